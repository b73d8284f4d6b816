package reason

import "slices"

// Table explains every code.
var Table = slices.Concat(network, storage, cluster, system)

// Passing reports whether c is a normal stage of a boot, which deserves
// attention only if it lasts.
func (c Code) Passing() bool {
	switch c {
	case TailscaleStarting, DataDiskSettling, Electing, ServerStarting, K3sStarting:
		return true
	}
	return false
}
