package store

import (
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
