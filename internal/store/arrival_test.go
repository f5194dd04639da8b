package store

import "testing"

// A master gains a slot each ms, while a peer does not answer.
func TestNewSlotIsListedAfterTheGracePeriodAndTheRecordStaysSmall(t *testing.T) {
	const grace = 3000
	peers := []string{"a", "b"}
	known := territory{survey: survey{slotSet{{0, 0}}, peers}}
	for now := range int64(4 * grace) {
		known = known.update(change{survey{slotSet{{0, uint16(now)}}, peers}, now}, func(_ []string, at int64) bool { return now >= at+grace })
		youngest := int64(known.Slots[0][1])
		if youngest > max(now-grace, 0) || youngest < now-grace-1000 || len(known.Changes) > 10 {
			t.Fatalf("at %d: %+v", now, known)
		}
	}
}

func TestPeerThatHasGoneIsAskedAboutUntilThatIsCleared(t *testing.T) {
	mine := slotSet{{0, 9}}
	known := territory{survey: survey{mine, []string{"a", "gone"}}}
	for now, clears := range []bool{false, false, true} {
		known = known.update(change{survey{mine, []string{"a"}}, int64(now)}, func(peers []string, at int64) bool {
			if len(peers) != 2 || at != 0 {
				t.Errorf("it asks about %v at %d", peers, at)
			}
			return clears
		})
	}
	if !known.sameTerritory(territory{survey: survey{mine, []string{"a"}}}) {
		t.Errorf("%+v", known)
	}
}
