package paths

// Tailscale's files, in an image whose config asks for it.
const (
	Tailscale  = "/usr/local/bin/tailscale"
	Tailscaled = "/usr/local/bin/tailscaled"
	// TailscaleKey holds the auth key.
	TailscaleKey = "/etc/prole/tailscale.key"
	// TailscaleSocket is where the tailscale command looks by default.
	TailscaleSocket = "/run/tailscale/tailscaled.sock"
	// TailscaleState holds the machine's identity on the tailnet. It is not
	// under NodeDir, since it outlasts the membership of a cluster.
	TailscaleState = DataDir + "/tailscale"
)
