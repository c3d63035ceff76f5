// Package console tests "idem console" in Chromium, on the records of a real proxy.
package console
