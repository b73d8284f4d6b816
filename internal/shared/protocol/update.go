package protocol

// UpdateOS begins an update unless one of that ID has begun, and tells how far it has come. It is called until it is
// Done. The node works on if the operator hangs up, and does not reboot.
var UpdateOS = Endpoint[Update, UpdateResult]{"/v1/update", operators}

// The calls about whose turn it is to update itself in the window, which servers answer.
var (
	// TakeTurn fails while another member has the turn, or is not Ready.
	TakeTurn = Endpoint[None, None]{"/v1/update/turn", members}
	// EndTurn does nothing unless the caller has it.
	EndTurn = Endpoint[None, None]{"/v1/update/end-turn", members}
)

// Update asks a node to look for updates of its packages, or to install them.
type Update struct {
	ID string `json:"id"`
	// Install goes by the lists that an update without it has fetched.
	Install bool `json:"install,omitempty"`
	// DryRun says that no install is to follow, so `health` does not report a failure.
	DryRun bool `json:"dryRun,omitempty"`
}

// UpdateResult is empty until it is Done.
type UpdateResult struct {
	Done bool `json:"done,omitempty"`
	// Packages are pending, or have been installed.
	Packages []Package `json:"packages,omitempty"`
	// Unfinished is true if an install has begun and not succeeded. Otherwise a Failure has changed nothing.
	Unfinished bool `json:"unfinished,omitempty"`
	// Reboot says why one is needed, or will be once Packages are installed.
	Reboot  string   `json:"reboot,omitempty"`
	Failure *Problem `json:"failure,omitempty"`
}

// Needed reports whether a look has found work for an install. That also checks the boot files for a reboot.
func (r UpdateResult) Needed() bool { return len(r.Packages) > 0 || r.Unfinished || r.Reboot != "" }

// Package is the update of one. From is empty for a new one.
type Package struct {
	Name string `json:"name"`
	From string `json:"from,omitempty"`
	To   string `json:"to"`
}
