//go:build unix

package kubeconfig

import (
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

func TestMergeFollowsAReplacedKey(t *testing.T) {
	paths := []string{put(t, work, 0o600)}
	merge := func(cred *trust.Credential, certificate, ca string) (Merged, error) {
		l := loginOf(cred, "attic")
		l.cluster.Server, l.cluster.CertificateAuthorityData = "https://192.0.2.1:6443", []byte(ca)
		l.user.ClientCertificateData = []byte(certificate)
		return l.Merge(t.Context(), paths)
	}
	cred := must(must(trust.NewClusterKey()).OperatorCredential())
	for _, certificate := range []string{"first", "second", "third"} {
		merged := must(merge(cred, certificate, "ours"))
		config := must(clientcmd.LoadFromFile(paths[0]))
		got := config.AuthInfos[config.Contexts["attic"].AuthInfo].ClientCertificateData
		if string(got) != certificate || len(config.Clusters) != 2 || len(config.AuthInfos) != 2 || merged.Switched {
			t.Fatalf("under the %s key: %+v\n%s", certificate, merged, text(paths[0]))
		}
		cred = must(must(cred.NextKey()).OperatorCredential())
	}
	if !must(merge(cred, "", "another")).Switched {
		t.Error("another cluster of the key takes the context unnoticed")
	}
	stranger := must(must(trust.NewClusterKey()).OperatorCredential())
	if _, err := merge(stranger, "", ""); err == nil || !strings.Contains(err.Error(), "for another cluster") {
		t.Errorf("with an unrelated key: %v", err)
	}
}
