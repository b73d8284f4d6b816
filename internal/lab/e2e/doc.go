// Package e2e holds the scenarios. Those that take minutes have the build tag e2e, and CI runs them all.
// Those that boot VMs have the tag vm as well. A test's name begins with its group.
package e2e
