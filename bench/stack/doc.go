// Package stack tests a payments service on pgxpool, River and Connect, with sealed
// records. service_test.go is the whole service.
package stack
