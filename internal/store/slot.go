package store

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
)

const slotCount = 16384

// hashTag returns the part of a key that decides its cluster slot.
func hashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}

// slotOf is CLUSTER KEYSLOT, which go-redis computes but does not export:
// the CRC-16/XMODEM of the hash tag.
func slotOf(key string) uint16 {
	var crc uint16
	for _, b := range []byte(hashTag(key)) {
		x := crc>>8 ^ uint16(b)
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return crc % slotCount
}

// slotTags holds a hash tag for each slot: the lowest number that lands there.
// With it a side key joins any lock's slot, whatever braces the lock's key has.
var slotTags = sync.OnceValue(func() *[slotCount]string {
	var tags [slotCount]string
	for n, found := 0, 0; found < slotCount; n++ {
		text := strconv.Itoa(n)
		if slot := slotOf(text); tags[slot] == "" {
			tags[slot] = "{" + text + "}"
			found++
		}
	}
	return &tags
})

// A slotRange is its first slot and its last.
type slotRange [2]uint16

func (r slotRange) has(slot uint16) bool { return r[0] <= slot && slot <= r[1] }

// A slotSet is ranges that are in order, and do not touch.
type slotSet []slotRange

func (s slotSet) has(slot uint16) bool {
	i, _ := slices.BinarySearchFunc(s, slot, func(r slotRange, slot uint16) int { return cmp.Compare(r[1], slot) })
	return i < len(s) && s[i].has(slot)
}

// union takes any ranges, in any order.
func (s slotSet) union(other slotSet) (all slotSet) {
	for _, r := range slices.SortedFunc(slices.Values(slices.Concat(s, other)), func(a, b slotRange) int { return cmp.Compare(a[0], b[0]) }) {
		if last := len(all) - 1; last >= 0 && r[0] <= all[last][1]+1 {
			all[last][1] = max(all[last][1], r[1])
		} else {
			all = append(all, r)
		}
	}
	return all
}

func (s slotSet) intersection(other slotSet) (both slotSet) {
	for len(s) > 0 && len(other) > 0 {
		if r := (slotRange{max(s[0][0], other[0][0]), min(s[0][1], other[0][1])}); r[0] <= r[1] {
			both = append(both, r)
		}
		if s[0][1] < other[0][1] {
			s = s[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// slotOwners is one node's word on which master has which slots.
type slotOwners []slotOwner

type slotOwner struct {
	slotRange
	id string // the start of the master's node id
}

func (s *session) slotOwners(ctx context.Context) (owners slotOwners, _ error) {
	runs, err := s.client.ClusterSlots(ctx).Result() //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
	for _, run := range runs {
		if len(run.Nodes) > 0 {
			id := run.Nodes[0].ID
			owners = append(owners, slotOwner{slotRange{uint16(run.Start), uint16(run.End)}, id[:min(len(id), 12)]})
		}
	}
	return owners, err
}

// of returns the id of the slot's master, or "".
func (o slotOwners) of(slot uint16) string {
	if i := slices.IndexFunc(o, func(run slotOwner) bool { return run.has(slot) }); i >= 0 {
		return o[i].id
	}
	return ""
}
