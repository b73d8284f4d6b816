package protocol

import (
	"fmt"

	"github.com/prole-image/prole-image/internal/shared/reason"
)

// Finding is something that is wrong, or that could not be checked. It holds no secret.
type Finding struct {
	Problem
	// Unknown is true if the check for Code could not be made.
	Unknown bool `json:"unknown,omitempty"`
}

// Wrong is a finding with the code's sentence, a detail and the code's next step.
// A Node's condition is written whenever the detail changes, so it gives a date rather than an age.
func Wrong(code reason.Code, format string, args ...any) Finding {
	return Finding{Problem: NewProblem(code.Errorf(format, args...))}
}

// Unknown is the finding that the check for code could not be made. The detail is a sentence that says why.
func Unknown(code reason.Code, format string, args ...any) Finding {
	const next = "Ask again in a minute. If it lasts, read `prole-image logs NODE`."
	return Finding{Problem: Problem{code, fmt.Sprintf(format, args...), next}, Unknown: true}
}
