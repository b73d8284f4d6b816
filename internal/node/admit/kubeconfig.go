package admit

import (
	"context"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// GrantAccess certifies an operator's key for the Kubernetes API. The certificate
// has no group, so all its rights come from a binding that can be deleted.
func (s *Server) GrantAccess(ctx context.Context, operator trust.Holder, rights protocol.Rights,
	req protocol.AccessRequest,
) (a protocol.Access, err error) {
	a.CA, err = os.ReadFile(s.K3s.Authority("server-ca.crt"))
	if err != nil {
		return a, err
	}
	signer, err := tls.LoadX509KeyPair(s.K3s.Authority("client-ca.crt"), s.K3s.Authority("client-ca.key"))
	if err != nil {
		return a, fmt.Errorf("read k3s's client CA: %w", err)
	}
	role := "cluster-admin"
	if rights == protocol.View {
		role = viewerRole
		if err := applyViewerRole(ctx, s.Client); err != nil {
			return a, err
		}
	}
	var user string
	if err := kube.Retry(func() (err error) {
		user, err = boundUser(ctx, s.Client, rights.User(operator.Name, s.Identity.Credential()), role)
		return err
	}); err != nil {
		return a, err
	}
	a.Certificate, err = certify(signer, user, req.CSR, s.Now())
	return a, err
}

func certify(signer tls.Certificate, user string, request []byte, now time.Time) ([]byte, error) {
	csr, err := x509.ParseCertificateRequest(request)
	if err == nil {
		err = csr.CheckSignature()
	}
	if err != nil {
		return nil, fmt.Errorf("bad certificate request: %w", err)
	}
	key, ok := csr.PublicKey.(*ecdsa.PublicKey)
	if !ok {
		return nil, errors.New("bad certificate request: not an ECDSA key")
	}
	// A server without a battery may boot into the past, though never to before its CA.
	start := now.Add(-24 * time.Hour)
	if signer.Leaf.NotBefore.Before(start) {
		start = signer.Leaf.NotBefore
	}
	return x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: user},
		NotBefore: start, NotAfter: now.AddDate(1, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}, signer.Leaf, key, signer.PrivateKey)
}

func bindingRef(name string) kube.Ref {
	return kube.Ref{APIVersion: rbacv1.SchemeGroupVersion.String(), Resource: "clusterrolebindings", Name: name}
}

// boundUser returns the user of an operator's binding. One that is there is left alone, since someone may have
// narrowed it. A new one is for a user that no certificate names yet, so that those which were shut out stay out.
func boundUser(ctx context.Context, client *kube.Client, name, role string) (user string, _ error) {
	ref := bindingRef(name)
	binding, err := kube.Get[rbacv1.ClusterRoleBinding](ctx, client, ref)
	for _, s := range binding.Subjects {
		if s.Kind == rbacv1.UserKind && protocol.IsUserOf(s.Name, name) {
			return s.Name, nil
		}
	}
	if !apierrors.IsNotFound(err) {
		return name, err
	}
	if _, err := updateCluster(ctx, client, func(c *clusterRecord) error {
		if c.AllLogins && !slices.Contains(c.Logins, name) {
			user, c.Logins = name, append(c.Logins, name)
		} else {
			user = protocol.NewUserOf(name)
		}
		return nil
	}); err != nil {
		return "", err
	}
	if err := kube.Create(ctx, client, ref, rbacv1.ClusterRoleBinding{
		TypeMeta:   metav1.TypeMeta{APIVersion: ref.APIVersion, Kind: "ClusterRoleBinding"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: user}},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role},
	}); err != nil {
		return "", fmt.Errorf("create the ClusterRoleBinding %s: %w", name, err)
	}
	return user, nil
}

// EndAccess deletes the bindings of revoked operators, and all that were made under an earlier cluster key.
func (s *Server) EndAccess(ctx context.Context, revoked []string) error {
	earlier := s.Identity.Credential().Earlier()
	if len(revoked)+len(earlier) == 0 {
		return nil
	}
	list, err := kube.Get[metav1.PartialObjectMetadataList](ctx, s.Client, bindingRef(""))
	for _, binding := range list.Items {
		user, ours := strings.CutPrefix(binding.Name, string(protocol.Administer))
		if !ours {
			user, ours = strings.CutPrefix(binding.Name, string(protocol.View))
		}
		// One of the first key names none, and so matches whichever is earlier.
		name, key, _ := strings.Cut(user, "@")
		outdated := slices.ContainsFunc(earlier, func(old string) bool { return strings.HasPrefix(old, key) })
		if ours && (outdated || slices.Contains(revoked, name)) {
			err = errors.Join(err, s.Client.Delete(ctx, bindingRef(binding.Name)))
		}
	}
	return err
}
