package manifest

import "encoding/json"

// Known is what a boot disk knows of its cluster's history.
// An image has it from the lock, and the node keeps it up to date.
type Known struct {
	// Revision is the last of `apply` that the disk's files are as new as.
	Revision int `json:"revision,omitempty"`
	// RevokedOperators are names, in order.
	RevokedOperators []string `json:"revokedOperators,omitempty"`
}

// Marshal returns the file's content.
func (k Known) Marshal() []byte {
	data, _ := json.Marshal(k) // a number and strings
	return append(data, '\n')
}
