// Package conformance has no code, only the one test suite that every adapter
// must pass: gin, echo v4, echo v5, ServeMux and chi.
package conformance
