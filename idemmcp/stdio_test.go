package idemmcp_test

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

func slowScript() *script {
	return &script{tools: defaultTools, answer: func(params jsontree.Value, n int) string {
		time.Sleep(time.Minute)
		return numbered(params, n)
	}}
}

func TestCanceledCallGoesOnAndIsNotAnswered(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := slowScript()
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", toAlice))
		synctest.Wait()
		c.write(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`)
		time.Sleep(2 * time.Minute)
		retry := readReply(t, c.roundTrip(callMessage(2, "send", toAlice)))
		assert.Equal(t, []string{"2", "replayed"}, []string{retry.Get("id").Raw(), retry.verdict})
	})
}

func TestCallOutlivesItsClientAndIsReplayedAfterARestart(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := slowScript()
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", toAlice))
		c.fromClient.Close()
		synctest.Wait()
		io.WriteString(c.fromServer, `{"jsonrpc":"2.0","id":1,"method":"elicitation/create"}`+"\n")
		require.NoError(t, <-c.ended)
		assert.Contains(t, strings.Join(s.received, ""), "no longer there")

		assert.Contains(t, startStdio(t, g, s).roundTrip(callMessage(1, "send", toAlice)), "replayed")
	})
}

func TestServerThatDiesInACallLeavesItUnknown(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := slowScript()
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", toAlice))
		synctest.Wait()
		c.fromServer.Close()
		assert.Equal(t, "outcome_unknown", readReply(t, <-c.toClient).verdict)
		assert.Error(t, <-c.ended)

		assert.Contains(t, startStdio(t, g, s).roundTrip(callMessage(1, "send", toAlice)), "outcome_unknown")
		assert.Equal(t, 1, s.count())
	})
}

func TestOnlyProtocolReachesTheClient(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{MaxMessageBytes: 2000})
		s := &script{}
		c := startStdio(t, g, s)
		large := `"` + strings.Repeat("x", 200_000) + `"`
		const request = `{"jsonrpc":"2.0","id":1,"method":"roots/list"}`
		io.WriteString(c.fromServer, strings.Join([]string{
			"Listening…", `{"level":"info"}`, request,
			`{"result":` + large + `,"jsonrpc":"2.0","id":"mine"}`,
			`{"jsonrpc":"2.0","id":2,"method":"sampling/createMessage","params":` + large + `}`, "",
		}, "\n"))
		assert.Equal(t, request, <-c.toClient)
		assert.Regexp(t, `"id":"mine","error".*2000 bytes`, <-c.toClient)
		synctest.Wait()
		assert.Regexp(t, `"id":2,"error".*2000 bytes`, s.received[0])
	})
}

func TestCarriageReturnCannotHideACall(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{}
		startStdio(t, g, s).roundTrip(`{"id":1,"method":"ping","x":` + "\r" + callMessage(2, "send", toAlice) + "\r}")
		assert.NotContains(t, s.received[0], "\r")
	})
}

func TestCallsReachTheServerInTheirOrder(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: defaultTools, answer: numbered, serial: true}
		c := startStdio(t, g, s)
		for i := range 50 {
			c.write(callMessage(int64(i), []string{"send", "count"}[i%2], fmt.Sprintf(`{"n":%d}`, i)))
		}
		for range 50 {
			got := readReply(t, <-c.toClient)
			n, _ := strconv.Atoi(got.Get("id").Raw())
			assert.Equal(t, fmt.Sprint("call ", n+1), got.texts[0])
		}
	})
}

func TestBusyServerIsJudgedByItsLastListUntilThatChanges(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: defaultTools, answer: numbered}
		c := startStdio(t, g, s)
		verdict := func(args string) string { return readReply(t, c.roundTrip(callMessage(1, "count", args))).verdict }
		assert.Empty(t, verdict(`{}`))
		s.set(func() { s.tools = "" })
		assert.Empty(t, verdict(`{}`))

		io.WriteString(c.fromServer, `{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}`+"\n")
		<-c.toClient
		assert.Equal(t, "ran", verdict(`{}`))
		assert.Equal(t, "upstream_unreachable", verdict(`{"repeat_of":"perhaps the tool's own"}`))
	})
}

func TestOpenRequestsDoNotHoldUpTheEnd(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, sendGuarded)
		s := slowScript()
		s.tools = ""
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", toAlice))
		c.write(`{"jsonrpc":"2.0","id":2,"method":"tools/list"}`)
		for _, id := range []string{"7", "8"} {
			io.WriteString(c.fromServer, `{"jsonrpc":"2.0","id":`+id+`,"method":"elicitation/create"}`+"\n")
			<-c.toClient
		}
		c.write(`{"jsonrpc":"2.0","id":7,"result":{}}`)
		c.fromClient.Close()
		require.NoError(t, <-c.ended)
		require.Len(t, s.received, 2)
		assert.Regexp(t, `"id":8,.*no longer there`, strings.Join(s.received, ""))
	})
}
