package protocol

type AddonState string

const (
	AddonPending AddonState = "pending" // it has not begun
	AddonWaiting AddonState = "waiting"
	AddonFailed  AddonState = "failed" // and is being tried again
	AddonReady   AddonState = "ready"  // it has been installed, and is no longer watched
)

type Addon struct {
	Name  string     `json:"name"`
	State AddonState `json:"state"`
	// Step is the one that it is at, until it is ready.
	Step string `json:"step,omitempty"`
	// Detail says what it waits for, or why it has failed.
	Detail string `json:"detail,omitempty"`
	// Server is the one that works on it, until it is ready.
	Server string `json:"server,omitempty"`
}
