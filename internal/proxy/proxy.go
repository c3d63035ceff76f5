// Package proxy puts a guard in front of an HTTP backend that has no keys.
package proxy
