// Command gen compiles the .proto files that it is given into Go files beside
// them. It stands in for protoc, so that Go modules are all it takes.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/pluginpb"
)

var plugins = map[string]string{
	"google.golang.org/protobuf/cmd/protoc-gen-go":     "paths=source_relative",
	"connectrpc.com/connect/cmd/protoc-gen-connect-go": "paths=source_relative,simple,package_suffix",
}

func main() {
	for _, name := range os.Args[1:] {
		if err := compile(name); err != nil {
			log.Fatalf("%s: %v", name, err)
		}
	}
}

func compile(name string) error {
	compiler := protocompile.Compiler{
		Resolver:       protocompile.WithStandardImports(&protocompile.SourceResolver{}),
		SourceInfoMode: protocompile.SourceInfoStandard,
	}
	files, err := compiler.Compile(context.Background(), name)
	if err != nil {
		return err
	}
	req := &pluginpb.CodeGeneratorRequest{FileToGenerate: []string{name}}
	for i := range files[0].Imports().Len() {
		req.ProtoFile = append(req.ProtoFile, protodesc.ToFileDescriptorProto(files[0].Imports().Get(i)))
	}
	req.ProtoFile = append(req.ProtoFile, protodesc.ToFileDescriptorProto(files[0]))
	for plugin, options := range plugins {
		req.Parameter = &options
		if err := generate(plugin, req); err != nil {
			return fmt.Errorf("%s: %w", plugin, err)
		}
	}
	return nil
}

func generate(plugin string, req *pluginpb.CodeGeneratorRequest) error {
	in, err := proto.Marshal(req)
	if err != nil {
		return err
	}
	cmd := exec.Command("go", "run", plugin)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(in), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return err
	}
	var resp pluginpb.CodeGeneratorResponse
	if err := proto.Unmarshal(out, &resp); err != nil {
		return err
	}
	if resp.Error != nil {
		return errors.New(resp.GetError())
	}
	for _, file := range resp.File {
		if err := os.WriteFile(file.GetName(), []byte(file.GetContent()), 0o644); err != nil {
			return err
		}
	}
	return nil
}
