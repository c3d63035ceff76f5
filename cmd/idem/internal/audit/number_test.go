package audit_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
)

func TestALostRunInAnotherSpellingIsNeverAbsent(t *testing.T) {
	const same, near = "same", "near"
	for _, tt := range [][3]string{
		{"1250.5", "1.2505E+03", same}, {"1200", "1.2e3", same}, {"-0.005", "-5E-03", same}, {"123456789012", "1.23456789012E+11", same},
		{"12000", "12E3", near}, {"80", "$80.00", near}, {"80", "`80.00", near}, {"A-1", "`A-1", near}, {"-80", "-R$ 80,00", near},
		{"1250.5", "1.250,50 €", near}, {"80", "USD 80.00", near}, {"80", "`￥80.00", near}, {"$80.00", "80", near},
	} {
		report, err := audit.Run(t.Context(), script{"B paid", tt[0] + " lost"}, strings.NewReader("invoice;status\nB;\n"+tt[1]+";\n"), options())
		require.NoError(t, err, tt)
		if tt[2] == same {
			assert.Equal(t, "happened "+tt[0], findings(report))
		} else {
			assert.Equal(t, "undecided "+tt[0]+", "+tt[1]+" like "+tt[0], findings(report))
		}
	}
}
