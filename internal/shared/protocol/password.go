package protocol

// ForgetPassword has the cluster forget the calling member's node password, so that k3s takes the next that it is shown.
var ForgetPassword = Endpoint[None, None]{"/v1/forget-password", members}
