package admit

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
)

// tokenLife is enough for a Pi to unpack k3s and fetch its certificates.
const tokenLife = 15 * time.Minute

// tokenLabel names the node that a token was made for.
const tokenLabel = "prole-image/node"

// bootstrapToken does what `k3s token create` does.
func bootstrapToken(ctx context.Context, client *kube.Client, node string, expires time.Time) (string, error) {
	text := strings.ToLower(rand.Text())
	id, secret := text[:6], text[6:22]
	object := &corev1.Secret{Type: corev1.SecretTypeBootstrapToken, StringData: map[string]string{
		"token-id":                       id,
		"token-secret":                   secret,
		"expiration":                     expires.Format(time.RFC3339),
		"usage-bootstrap-authentication": "true",
		"usage-bootstrap-signing":        "true",
		"auth-extra-groups":              "system:bootstrappers:k3s:default-node-token",
		"description":                    "prole-image: enrolment of " + node,
	}}
	object.Name, object.Labels = "bootstrap-token-"+id, map[string]string{tokenLabel: node}
	if err := client.CreateSecret(ctx, object); err != nil {
		return "", fmt.Errorf("create a bootstrap token: %w", err)
	}
	return id + "." + secret, nil
}

func endTokens(ctx context.Context, client *kube.Client, name string) error {
	tokens := kube.System("secrets", "")
	tokens.Selector = tokenLabel + "=" + name
	return client.Delete(ctx, tokens)
}
