package protocol

import "time"

// System tells which box a machine is, and what it runs. A field is empty where the machine does not say.
type System struct {
	Model  string `json:"model,omitempty"`
	Serial string `json:"serial,omitempty"`
	// MAC is the permanent address of the link in use, or else of the first that has one.
	MAC string `json:"mac,omitempty"`
	// IDs are all that an entry under nodes can match it by, the best first.
	IDs           []string `json:"ids,omitempty"`
	OS            string   `json:"os,omitempty"`
	Kernel        string   `json:"kernel,omitempty"`
	UptimeSeconds int64    `json:"uptimeSeconds,omitempty"`
}

// Identify has any machine show itself to whoever stands before it, for IdentifyFor from the latest call.
var Identify = Endpoint[None, Identified]{"/v1/identify", operators}

const IdentifyFor = time.Minute

// Identified is where a machine shows itself.
type Identified struct {
	// LED is the kernel's name for the one that blinks, and empty if none does.
	LED     string `json:"led,omitempty"`
	Console bool   `json:"console,omitempty"`
}

// GetSSH asks any machine how to log in to it.
var GetSSH = Endpoint[None, SSH]{"/v1/ssh", operators}

type SSH struct {
	// User is the config's. It is empty on a machine that was installed in place.
	User string `json:"user,omitempty"`
	// Port is 0 on a machine that has no sshd.
	Port uint16 `json:"port,omitempty"`
	// HostKeys are the public ones, each as the line in its file.
	HostKeys []string `json:"hostKeys,omitempty"`
}
