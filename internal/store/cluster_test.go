package store

import (
	"io"
	"testing"
)

// The map still has the slot on "old", as it does for as long as reading a new one takes.
func TestOpStaysWithTheMasterThatRedisNamedWhileTheMapIsOld(t *testing.T) {
	slots := &slotMap{byAddr: map[string]*node{"old:1": {}, "owner:1": {}, "importer:1": {}}}
	slots.bySlot[0] = slots.byAddr["old:1"]
	c := &cluster{remap: make(chan struct{}, 1)}
	c.slots.Store(slots)

	moved, ask := scriptError("MOVED 0 owner:1"), scriptError("ASK 0 importer:1")
	for name, steps := range map[string][]struct {
		answer error
		next   string
	}{
		"the owner is not ready":  {{moved, "owner:1"}, {errNewSlot, "owner:1"}, {errAgain, "owner:1"}},
		"the slot migrates again": {{moved, "owner:1"}, {ask, "owner:1"}, {ask, "importer:1"}, {errAgain, "owner:1"}},
		"the owner fails":         {{moved, "owner:1"}, {io.EOF, "old:1"}},
		"the owner is demoted":    {{moved, "owner:1"}, {errReplica, "old:1"}},
	} {
		o := op{Ticket: new(Ticket)}
		for i, step := range steps {
			o.redirection = c.redirect(o.redirection, classify(step.answer))
			if n, _ := c.route(o); n != slots.byAddr[step.next] {
				t.Errorf("%s: after answer %d, %q, it does not go to %s", name, i+1, step.answer, step.next)
			}
		}
	}
}
