// Command bench measures routelock beside other Go lock libraries, on a
// redis-server that it starts, and prints Markdown tables.
//
//	go run -C internal/bench .                 everything
//	go run -C internal/bench . -run '^peers'   beside the other libraries
//
// The entrants of an experiment take turns, and each figure is the median of
// the rounds. An operation that fails ends the run.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9/logging"
)

type plan struct {
	match  *regexp.Regexp
	rounds int
	length time.Duration
	alone  bool
}

func main() {
	if runChild() {
		return
	}
	run := flag.String("run", "", "run the experiments whose group/name matches this `regexp`")
	rounds := flag.Int("rounds", 5, "rounds of each experiment")
	length := flag.Duration("time", time.Second, "length of a round")
	alone := flag.Bool("alone", false, "run only the first entrant, routelock")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this `file`")
	chart := flag.String("chart", "", "write an SVG chart of the peers group's ratios to this `file`")
	flag.Parse()

	if *profile != "" {
		file := must(os.Create(*profile))
		defer file.Close()
		check(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
	}
	fmt.Printf("%s, %s/%s, %d CPUs; median of %d rounds of %v\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), *rounds, *length)
	bars := plan{must(regexp.Compile(*run)), *rounds, *length, *alone}.execute(os.Stdout)
	if *chart != "" {
		check(os.WriteFile(*chart, drawChart(bars), 0o644))
	}
}

func init() {
	logging.Disable()
	gin.SetMode(gin.ReleaseMode)
}

// An experiment compares its first entrant with the best of the others.
type experiment struct {
	name     string
	entrants func(*scope) []entrant
	lines    []line
	length   float64 // of a round, as a multiple of the usual; 0 is 1
	once     bool    // it compares nothing, and is slow
}

// An entrant makes one measurement. What it starts in the scope ends with it.
type entrant struct {
	name    string
	measure func(s *scope, length time.Duration) sample
}

func (p plan) execute(out io.Writer) (bars []bar) {
	for _, group := range []struct {
		name        string
		experiments []experiment
	}{{"peers", headlines()}, {"path", paths()}, {"link", links()}, {"topology", topologies()}, {"scale", limits()}, {"cost", costs()}, {"wide", wide()}, {"minimal", minimalPrograms()}} {
		report := table{out: out, title: group.name}
		for _, e := range group.experiments {
			if p.match.MatchString(group.name + "/" + e.name) {
				report.add(e, p.measure(e))
			}
		}
		if group.name == "peers" {
			bars = report.bars
		}
	}
	return bars
}

func (p plan) measure(e experiment) []result {
	var outer scope
	defer outer.close()
	entrants, rounds, length := e.entrants(&outer), p.rounds, p.length
	if p.alone {
		entrants = entrants[:1]
	}
	if e.once {
		rounds = 1
	}
	if e.length > 0 {
		length = time.Duration(float64(length) * e.length)
	}
	results := make([]result, len(entrants))
	for round := range rounds {
		for turn := range entrants {
			i := (turn + round) % len(entrants)
			results[i].name = entrants[i].name
			results[i].samples = append(results[i].samples, entrants[i].take(length))
		}
	}
	return results
}

func (e entrant) take(length time.Duration) sample {
	var inner scope
	defer inner.close()
	runtime.GC()
	return e.measure(&inner, length)
}

// A scope is a redistest.TB outside a test.
type scope struct{ cleanups []func() }

func (s *scope) Helper()                        {}
func (s *scope) Cleanup(f func())               { s.cleanups = append(s.cleanups, f) }
func (s *scope) Fatalf(format string, a ...any) { log.Panicf(format, a...) }
func (s *scope) Skipf(format string, a ...any)  { log.Panicf(format, a...) }

func (s *scope) close() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
