package addons

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// maxChart is the largest archive that fits, in base64, into the ConfigMap to which k3s copies it.
const maxChart = 750 << 10

// localChart returns a checked archive, of a file or a directory.
func localChart(source string) (archive []byte, err error) {
	if info, statErr := os.Stat(source); statErr == nil && info.IsDir() {
		archive, err = pack(source)
	} else {
		archive, err = readFile(source)
	}
	switch {
	case err != nil:
		return nil, hint.With(fmt.Errorf("cannot be read: %w", err), "check its files")
	case len(archive) > maxChart:
		return nil, hint.With(errors.New("is larger, packed, than the 750 KiB that a HelmChart holds"),
			"list what it does not need in .helmignore, or serve it from a repository")
	}
	return archive, checkArchive(archive)
}

// pack does what `helm package` does, without times or owners.
func pack(dir string) ([]byte, error) {
	rules, _ := os.ReadFile(filepath.Join(dir, ".helmignore")) // it is optional
	var archive bytes.Buffer
	z := gzip.NewWriter(&archive)
	w := tar.NewWriter(z)
	skip := ignoring(".git/\ntemplates/.?*\n" + text.Plain(rules))
	var add func(name string) error
	add = func(name string) error {
		// Helm follows a link to a directory, such as a shared subchart. The system ends a loop of them with an error.
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && info.IsDir() {
			return walk(filepath.Join(dir, name),
				func(below string, isDir bool) bool { return skip(name, true) || skip(path.Join(name, below), isDir) },
				func(below string) error { return add(path.Join(name, below)) })
		}
		data, err := readFile(filepath.Join(dir, name))
		if err == nil {
			err = w.WriteHeader(&tar.Header{Name: "chart/" + name, Mode: 0o644, Size: int64(len(data))})
		}
		if err == nil {
			_, err = w.Write(data)
		}
		return err
	}
	err := errors.Join(walk(dir, skip, add), w.Close(), z.Close())
	return archive.Bytes(), err
}

// ignoring applies the patterns of a .helmignore.
func ignoring(rules string) func(name string, isDir bool) bool {
	return func(name string, isDir bool) bool {
		for rule := range strings.Lines(rules) {
			pattern, dirsOnly := strings.CutSuffix(strings.TrimSpace(rule), "/")
			subject := path.Base(name)
			if strings.Contains(pattern, "/") {
				subject = name
			}
			if ok, _ := path.Match(strings.TrimPrefix(pattern, "/"), subject); ok && (isDir || !dirsOnly) {
				return true
			}
		}
		return false
	}
}

// description is a Chart.yaml.
type description struct {
	Name, Version, Type string
	Dependencies        []struct{ Name string }
}

// checkArchive finds what would keep helm from installing a chart at all.
func checkArchive(archive []byte) error {
	chart, subcharts, err := readArchive(archive)
	switch {
	case hint.Next(err) != "":
		return err
	case err != nil || chart == nil:
		return hint.With(errors.New("is not a Helm chart, which has a Chart.yaml"),
			"name the chart's directory, or an archive from `helm package`")
	case chart.Name == "" || chart.Version == "":
		return hint.With(errors.New("has a Chart.yaml that does not give a name and a version"),
			"check it with `helm lint`")
	case chart.Type == "library":
		return hint.With(errors.New("is a library chart, which cannot be installed"), "name a chart that uses it")
	}
	for _, d := range chart.Dependencies {
		if !slices.ContainsFunc(subcharts, func(name string) bool { return strings.Contains(name, d.Name) }) {
			return hint.With(fmt.Errorf("lacks its dependency %q under charts/", d.Name),
				"run `helm dependency build` in it")
		}
	}
	return nil
}

// loadedByHelm matches the YAML of a chart and its unpacked subcharts that is no template.
var loadedByHelm = regexp.MustCompile(`^(charts/[^/]+/)*(Chart|values)\.yaml$`)

// readArchive returns Chart.yaml, and the names of what is under charts/: its files', and its charts' own.
func readArchive(archive []byte) (chart *description, subcharts []string, err error) {
	z, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return nil, nil, err
	}
	reader := &yamldoc.Reader{Limits: yamldoc.Standard}
	for files := tar.NewReader(io.LimitReader(z, 2*maxFile)); ; {
		h, err := files.Next()
		if errors.Is(err, io.EOF) {
			return chart, subcharts, nil
		} else if err != nil {
			return nil, nil, err
		}
		_, name, _ := strings.Cut(path.Clean(h.Name), "/")
		if rest, ok := strings.CutPrefix(name, "charts/"); ok {
			top, _, _ := strings.Cut(rest, "/")
			subcharts = append(subcharts, top)
		}
		if !loadedByHelm.MatchString(name) {
			continue
		}
		found, err := readChartFile(reader, name, files)
		switch {
		case err != nil:
			return nil, nil, err
		case name == "Chart.yaml":
			chart = &found
		default:
			subcharts = append(subcharts, found.Name)
		}
	}
}

// readChartFile returns the description in a Chart.yaml, and only checks any other file.
func readChartFile(reader *yamldoc.Reader, name string, file io.Reader) (found description, err error) {
	data, err := io.ReadAll(io.LimitReader(file, int64(reader.Text)+1))
	if err != nil {
		return found, err
	}
	plain := text.Plain(data)
	if _, fault := reader.Read(plain); fault != nil {
		return found, hint.With(fmt.Errorf("has a fault in %.200q: %w", name, fault), "%s", fault.Fix)
	}
	if path.Base(name) == "Chart.yaml" && yaml.Unmarshal([]byte(plain), &found) != nil {
		return found, hint.With(fmt.Errorf("has a value of the wrong type in %.200q", name),
			"check it with `helm lint`")
	}
	return found, nil
}
