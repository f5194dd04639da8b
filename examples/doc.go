// Package examples has no code. Its directories are programs to copy from, and
// its tests check that they work outside this module and that the docs quote
// code that compiles.
package examples
