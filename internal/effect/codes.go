package effect

import "slices"

// A CodeRule is a row of the table for the codes of gRPC and Connect, by their numbers in
// google/rpc/code.proto. It gives them the HTTP status whose rule in [Table] they follow.
type CodeRule struct {
	Codes  []int
	Status int
}

// Codes has the codes that blame the request. Any other can come after the effect, and so
// proves nothing: a client makes ResourceExhausted itself, of a response that is too large.
var Codes = []CodeRule{
	{[]int{3, 9, 11}, 400}, // InvalidArgument, FailedPrecondition, OutOfRange
	{[]int{16}, 401},       // Unauthenticated
	{[]int{7}, 403},        // PermissionDenied
	{[]int{5}, 404},        // NotFound
	{[]int{6}, 409},        // AlreadyExists
}

// StatusOfCode returns the 4xx that a code counts as, or zero if it does not blame the request.
func StatusOfCode(code int) int {
	for _, r := range Codes {
		if slices.Contains(r.Codes, code) {
			return r.Status
		}
	}
	return 0
}

// The codes with which a client or a gateway reports that no answer came.
const (
	codeCanceled         = 1
	codeDeadlineExceeded = 4
	codeUnavailable      = 14
)

// unanswered reports whether an RPC's status may stand for a lost answer. refusal is the
// error code of the guard that made it, if one did. A broken connection, a failed dial and
// a server's own refusal are all Unavailable, so only a guard's word can clear that code.
func unanswered(code int, refusal string) bool {
	return code == codeCanceled || code == codeDeadlineExceeded || code == codeUnavailable && OfResponse(Client, 503, refusal) != None
}
