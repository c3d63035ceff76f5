package compat_test

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	echo4 "github.com/labstack/echo/v4"
	echo4middleware "github.com/labstack/echo/v4/middleware"
	echo5 "github.com/labstack/echo/v5"
	echo5middleware "github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// firstAdapters mount the guard as a router's users try first, and not as the recipes do.
var firstAdapters = map[string]func(*app, middleware) http.Handler{
	"Echo 4": func(a *app, once middleware) http.Handler {
		e := echo4.New()
		e.POST("/", a.echo4Pay, echo4middleware.Recover(), echo4.WrapMiddleware(once))
		return e
	},
	"Echo 5": func(a *app, once middleware) http.Handler {
		e := echo5.New()
		e.POST("/", a.echo5Pay, echo5middleware.Recover(), echo5.WrapMiddleware(once))
		return e
	},
	"Gin": func(a *app, once middleware) http.Handler {
		engine := gin.New()
		engine.POST("/", gin.Recovery(), ginNext(once), renderErrors, a.ginPay)
		return engine
	},
	"Gin, with errors rendered outside": func(a *app, once middleware) http.Handler {
		engine := gin.New()
		engine.POST("/", gin.Recovery(), renderErrors, ginNext(once), a.ginPay)
		return engine
	},
}

func ginNext(once middleware) gin.HandlerFunc {
	return func(c *gin.Context) {
		once(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { c.Next() })).ServeHTTP(c.Writer, c.Request)
		c.Abort()
	}
}

func TestAnAnswerThatTheGuardDidNotSeeIsNeverReplayed(t *testing.T) {
	for name, router := range firstAdapters {
		for _, do := range []string{"json", "status", "error", "panic"} {
			t.Run(name+"/"+do, func(t *testing.T) {
				a := new(app)
				server := serve(t, router(a, newGuard(t)))
				first, retry := post(t, server, "/?do="+do, "k"), post(t, server, "/?do="+do, "k")
				assert.EqualValues(t, 1, a.runs.Load())
				assert.Equal(t, post(t, server, "/?do="+do, ""), first, "the first caller is answered as without a key")
				if strings.HasPrefix(name, "Echo") && first.status < 400 {
					first.replayed = true
					assert.Equal(t, first, retry, "the guard saw this one")
				} else {
					assert.Contains(t, []string{"outcome_unknown", "response_not_kept"}, retry.refusal)
					assert.GreaterOrEqual(t, retry.status, 400)
				}
			})
		}
	}
}

func TestAWaitingDuplicateGetsNoSuccessThatTheGuardDidNotSee(t *testing.T) {
	for name, router := range firstAdapters {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log strings.Builder
				guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
					idempotency.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
				require.NoError(t, err)
				a := new(app)
				h := router(a, func(next http.Handler) http.Handler {
					return guard.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
						time.Sleep(time.Second)
						next.ServeHTTP(w, r)
					}))
				})
				send := func(w http.ResponseWriter) {
					r := httptest.NewRequest(http.MethodPost, "/?do=error", nil)
					r.Header.Set("Idempotency-Key", "k")
					h.ServeHTTP(w, r)
				}
				first, duplicate := httptest.NewRecorder(), httptest.NewRecorder()
				go send(first)
				synctest.Wait()
				send(duplicate)
				synctest.Wait()
				assert.Equal(t, 402, first.Code)
				assert.Contains(t, []string{"outcome_unknown", "response_not_kept"}, duplicate.Header().Get("Idempotency-Error"))
				assert.EqualValues(t, 1, a.runs.Load())
				assert.Contains(t, log.String(), "docs/recipes.md")
			})
		})
	}
}

func TestAHandlerThatWritesNothingIsStillA200(t *testing.T) {
	once := newGuard(t)
	plain := once(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	engine, e4, e5 := gin.New(), echo4.New(), echo5.New()
	engine.POST("/plain", gin.WrapH(plain))
	engine.POST("/recipe", ginGuard(engine, once), func(*gin.Context) {})
	e4.POST("/plain", echo4.WrapHandler(plain))
	e4.POST("/recipe", func(echo4.Context) error { return nil }, echo4.WrapMiddleware(unguarded), echo4Guard(once))
	e5.POST("/plain", echo5.WrapHandler(plain))
	e5.POST("/recipe", func(*echo5.Context) error { return nil }, echo5.WrapMiddleware(unguarded), echo5Guard(once))
	chi := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		plain.ServeHTTP(chimiddleware.NewWrapResponseWriter(w, r.ProtoMajor), r)
	})
	for name, h := range map[string]http.Handler{"Gin": engine, "Echo4": e4, "Echo5": e5, "chi": chi} {
		server := serve(t, h)
		for _, path := range []string{"/plain", "/recipe"} {
			assert.Equal(t, reply{status: 200}, post(t, server, path, name+path), name+path)
			assert.Equal(t, reply{status: 200, replayed: true}, post(t, server, path, name+path), name+path)
		}
	}
}
