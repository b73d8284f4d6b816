package cmd_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
	"testing"
)

// A type with more methods than this has more than one job.
const maxMethods = 32

func TestNoTypeOfTheNodeIsTooLarge(t *testing.T) {
	const sources = `{{$dir := .Dir}}{{range .GoFiles}}{{$dir}}/{{.}} {{end}}`
	methods := map[string]int{}
	for _, name := range goList(t, "-f", sources, module+"firstboot", module+"internal/node/...") {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for _, decl := range file.Decls {
			if f, ok := decl.(*ast.FuncDecl); ok && f.Recv != nil {
				receiver := strings.TrimPrefix(types.ExprString(f.Recv.List[0].Type), "*")
				methods[filepath.Base(filepath.Dir(name))+"."+receiver]++
			}
		}
	}
	for name, count := range methods {
		if count > maxMethods {
			t.Errorf("%s has %d methods", name, count)
		}
	}
}
