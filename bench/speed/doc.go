// Package speed measures the guard beside its floors and its fastest peer.
package speed
