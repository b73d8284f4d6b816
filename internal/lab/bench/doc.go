// Package bench holds the benchmarks of `make bench`, each beside a peer in the
// same run. They have the build tag e2e, and need root.
package bench
