// Package compat tests the middleware with other people's routers and clients.
// The recipes in docs/recipes.md are excerpts of these tests.
package compat
