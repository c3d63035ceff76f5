package compat_test

import (
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
)

func init() {
	gin.SetMode(gin.TestMode)
	gin.DefaultErrorWriter = io.Discard
}

func ginGuard(engine *gin.Engine, once func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		writer, request := c.Writer, c.Request
		defer func() { c.Writer, c.Request = writer, request }() // also for Recovery
		once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// Despite its name, this is how to get Gin's own writer around w.
			c.Writer, c.Request = gin.CreateTestContextOnly(w, engine).Writer, r
			c.Next()
			if len(c.Errors) > 0 && !c.Writer.Written() && c.Writer.Status() == http.StatusOK {
				c.Status(http.StatusInternalServerError) // an unanswered error is no success
			}
			c.Writer.WriteHeaderNow()
		})).ServeHTTP(writer, request)
		c.Abort() // or Gin would go on to the handler after a replay
	}
}

func ginRouter(a *app, once middleware, m mounting) http.Handler {
	pay := a.ginPay
	engine := gin.New()
	if m == perRoute {
		engine.Use(gin.Recovery())
		engine.POST("/orders/:id/pay", ginGuard(engine, once), renderErrors, pay)
		return engine
	}
	if m == aroundRecovery {
		engine.Use(gin.Recovery())
	}
	engine.POST("/orders/:id/pay", renderErrors, pay)
	return once(engine)
}

func renderErrors(c *gin.Context) {
	if c.Next(); len(c.Errors) > 0 && !c.Writer.Written() {
		c.JSON(402, c.Errors.JSON())
	}
}

func (a *app) ginPay(c *gin.Context) {
	a.runs.Add(1)
	switch c.Query("do") {
	case "json":
		c.JSON(201, gin.H{"order": c.Param("id")})
	case "status":
		c.Status(204)
	case "error":
		c.Error(errors.New("declined"))
	case "nothing":
		idempotency.Declare(c.Request.Context(), idempotency.EffectNone)
		c.AbortWithStatus(503)
	case "panic":
		panic("on purpose")
	case "stream":
		c.Stream(func(w io.Writer) bool { io.WriteString(w, "one\n"); return false })
		<-a.resume
		c.Writer.WriteString("two\n")
	}
}

func TestGinErrorsRenderedOutsideTheGuardAreNotSavedAsSuccess(t *testing.T) {
	engine := gin.New()
	engine.POST("/", renderErrors, ginGuard(engine, newGuard(t)), new(app).ginPay)
	server := serve(t, engine)
	assert.Equal(t, 402, post(t, server, "/?do=error", "k").status)
	assert.Equal(t, reply{status: 500, replayed: true}, post(t, server, "/?do=error", "k"))
}
