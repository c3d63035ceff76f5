package compat_test

import (
	"io"
	"net/http"

	"github.com/labstack/echo/v5"
	echomiddleware "github.com/labstack/echo/v5/middleware"

	"github.com/idempotency/idempotency"
)

func echo5Guard(once func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) (err error) {
			response, request := c.Response(), c.Request()
			defer func() { c.SetResponse(response); c.SetRequest(request) }() // also for Recover
			once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.SetResponse(echo.NewResponse(w, c.Logger()))
				c.SetRequest(r)
				if err = next(c); err != nil {
					c.Echo().HTTPErrorHandler(c, err) // now, so that the guard saves it
				}
			})).ServeHTTP(response, request)
			return err
		}
	}
}

func echo5Router(a *app, once middleware, m mounting) http.Handler {
	pay := a.echo5Pay
	e := echo.New()
	if m == perRoute {
		e.Use(echomiddleware.Recover())
		e.POST("/orders/:id/pay", pay, echo5Guard(once))
		return e
	}
	if m == aroundRecovery {
		e.Use(echomiddleware.Recover())
	}
	e.POST("/orders/:id/pay", pay)
	return once(e)
}

func (a *app) echo5Pay(c *echo.Context) error {
	a.runs.Add(1)
	switch c.QueryParam("do") {
	case "json":
		return c.JSON(201, map[string]string{"order": c.Param("id")})
	case "error":
		return echo.NewHTTPError(402, "declined")
	case "nothing":
		idempotency.Declare(c.Request().Context(), idempotency.EffectNone)
		return echo.ErrServiceUnavailable
	case "panic":
		panic("on purpose")
	case "stream":
		io.WriteString(c.Response(), "one\n")
		http.NewResponseController(c.Response()).Flush()
		<-a.resume
		_, err := io.WriteString(c.Response(), "two\n")
		return err
	}
	return c.NoContent(204)
}
