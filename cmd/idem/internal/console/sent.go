package console

import (
	"sync"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const maxSentForms = 5 * maxBatch

// sentForms remembers what the latest forms have settled, so that a reload or a double click is
// not taken for a conflict. Its lock is held while a form is carried out: a second click waits for the first.
type sentForms struct {
	sync.Mutex
	settled map[sentForm]operator.Resolution
	order   []sentForm
}

type sentForm struct {
	digest string
	target operator.Target
}

func (v *visit) formDigest() string {
	if v.digest == "" {
		v.digest = digest(v.User + "\n" + v.PostForm.Encode())
	}
	return v.digest
}

func (s *sentForms) find(v *visit, target operator.Target) (operator.Resolution, bool) {
	r, ok := s.settled[sentForm{v.formDigest(), target}]
	return r, ok
}

func (s *sentForms) add(v *visit, r operator.Resolution) {
	if s.settled == nil {
		s.settled = map[sentForm]operator.Resolution{}
	}
	key := sentForm{v.formDigest(), operator.Target{ID: r.ID, Attempt: r.Attempt}}
	r.Answer.Body = nil // it may be large
	s.settled[key], s.order = r, append(s.order, key)
	if len(s.order) > maxSentForms {
		delete(s.settled, s.order[0])
		s.order = s.order[1:]
	}
}
