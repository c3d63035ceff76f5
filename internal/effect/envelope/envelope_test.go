package envelope_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/effect/envelope"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const rows = `"data":[{"id":1,"total":99,"next_payment_attempt":17,"cursor":"c","links":[{"rel":"next"}]}]`

// Each has what a first page of several says, and what an only page says.
var providers = [][2]string{
	{`"has_more":true`, `"has_more":false,"url":"/v1/charges"`},
	{`"meta":{"cursors":{"before":null,"after":"P1"},"limit":1}`, `"meta":{"cursors":{"before":null,"after":null},"limit":50}`},
	{`"links":[{"rel":"self"},{"rel":"next","href":"/2"}]`, `"links":[{"rel":"self","href":"/1"}],"total_items":1`},
	{`"response_metadata":{"next_cursor":"a"}`, `"ok":true,"response_metadata":{"next_cursor":""}`},
	{`"pageInfo":{"hasNextPage":true}`, `"pageInfo":{"endCursor":"a","hasNextPage":false,"hasPreviousPage":false}`},
	{`"pageInfo":{"endCursor":"a"}`, `"pageInfo":{"endCursor":null}`},
	{`"_links":{"next":{"href":"/2"}}`, `"_links":{"self":{"href":"/1"},"next":{"href":null}}`},
	{`"links":{"prev":"/1","next":null}`, `"links":{"next":null},"included":[{"total":500,"next_payment_attempt":3}]`},
	{`"@odata.nextLink":"/2"`, `"@odata.count":1,"@odata.deltaLink":"/d"`},
	{`"LastEvaluatedKey":{"id":{"S":"a"}}`, `"Count":1,"IsTruncated":false`},
	{`"done":false`, `"done":true,"totalSize":1`},
	{`"pagination":{"page":1,"pageCount":2}`, `"pagination":{"page":1,"pageSize":100,"pageCount":1,"itemCount":1}`},
	{`"startPosition":1,"maxResults":1`, `"startPosition":1,"maxResults":1,"totalCount":1`},
	{`"cursor":"a"`, `"total_amount":500,"rate_limit":{"remaining":9,"limit":10}`},
	{`"page":0,"next_page_uri":"/2"`, `"page":0,"page_size":50,"next_page_uri":null,"previous_page_uri":null`},
	{`"is_last":0`, `"is_last":1`},
	{`"last_page":"no"`, `"last_page":"yes"`},
	{`"eof":false`, `"eof":true`},
	{`"older":"/2"`, `"older":null`},
	{`"pagination":{"forward":"a"}`, `"pagination":{"forward":null}`},
	{`"paging":{"from":0,"to":1,"of":9}`, `"paging":{"from":0,"to":1,"total":1}`},
	{`"search_after":[1,"a"]`, `"search_after":[]`},
	{`"pagingState":"a"`, `"pagingState":null`},
	{`"resultSizeEstimate":9`, `"resultSizeEstimate":1`},
	{`"status":"error"`, `"status":"ok"`},
	{`"errorMessage":"down"`, `"errorMessage":"","error_code":0`},
	{`"no_more":false`, `"no_more":true`},
	{`"isLast":false`, `"startAt":0,"maxResults":50,"total":1,"isLast":true`},
	{`"last":false`, `"last":true,"size":20,"number":0,"totalPages":1,"totalElements":1,"pageable":{"pageSize":20,"offset":0}`},
	{`"total":{"value":2}`, `"timed_out":false,"_shards":{"total":5,"failed":0},"total":{"value":1,"relation":"eq"}`},
	{`"offset":"itr1"`, `"more_info":"/docs","created_after":"2026"`},
	{`"metadata":[{"total":2}]`, `"metadata":[{"total":1}]`},
	{strings.Repeat(`"a":{`, 40) + `"NEXTPAGETOKEN":"a"` + strings.Repeat("}", 40), `"nextSyncToken":"a"`},
}

func incomplete(t *testing.T, text string, header http.Header) string {
	t.Helper()
	doc, err := jsontree.Parse([]byte(text))
	require.NoError(t, err, text)
	return envelope.Answer{Body: doc, List: doc.Get("data"), Header: header}.Incomplete()
}

func TestAnswersAreWholeOnlyWithNoSignOfAnotherPage(t *testing.T) {
	for _, pages := range providers {
		for i, members := range pages {
			for _, text := range []string{"{" + rows + "," + members + "}", "{" + members + "," + rows + "}"} {
				why := incomplete(t, text, nil)
				assert.Equal(t, i == 1, why == "", "answer with %s: %s", members, why)
			}
		}
	}
}

func TestHeadersTellOfOtherPages(t *testing.T) {
	for name, values := range map[string][2]string{
		"Link":              {`</1>; rel=first, </2>; rel="next"`, `</next>; rel="self"`},
		"X-Next-Page":       {"2", ""},
		"X-Total-Count":     {"2", "1"},
		"X-Wp-Totalpages":   {"2", "1"},
		"Content-Range":     {"0-0/*", "items 0-0/1"},
		"X-Ms-Continuation": {"a", ""},
		"X-Pagination":      {`{"HasNext":true}`, `{"HasNext":false,"PageSize":9}`},
	} {
		for i, value := range values {
			why := incomplete(t, "{"+rows+"}", http.Header{name: {value}, "X-Ratelimit-Remaining": {"9"}, "Content-Length": {"99"}})
			assert.Equal(t, i == 1, why == "", "%s: %s: %s", name, value, why)
		}
	}
}
