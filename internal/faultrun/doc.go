// Package faultrun has only tests. They send HTTP load to real processes while
// they break Redis and those processes, and then check who held what, and when.
// See docs/fault-run.md.
package faultrun
