// Package e2e holds the scenarios. Those that boot VMs or take minutes have the
// build tag e2e; a test's name begins with its group.
package e2e
