package daemon

import (
	"encoding/base64"
	"fmt"
	"strconv"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "aenv/runtime/guest/internal/api/processpb"
)

// jsonCodec is protobuf's JSON, with the frames of an ordinary command written
// directly: they are most of what a daemon sends, and reflection is slow on
// an emulated CPU.
type jsonCodec struct{}

func (jsonCodec) Name() string { return "json" }

func (c jsonCodec) Marshal(v any) ([]byte, error) { return c.MarshalAppend(nil, v) }

// MarshalAppend lets connect reuse its buffers.
func (jsonCodec) MarshalAppend(b []byte, v any) ([]byte, error) {
	if frame, ok := v.(*pb.EventFrame); ok {
		if out := appendEvent(b, frame.GetEvent()); out != nil {
			return out, nil
		}
	}
	m, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", v)
	}
	return protojson.MarshalOptions{}.MarshalAppend(b, m)
}

func (jsonCodec) Unmarshal(b []byte, v any) error {
	m, ok := v.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a protobuf message", v)
	}
	return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(b, m)
}

// appendEvent returns nil for an event that it leaves to protojson.
func appendEvent(b []byte, event *pb.Event) []byte {
	if start := event.GetStart(); start != nil {
		b = strconv.AppendUint(append(b, `{"event":{"start":{"pid":`...), uint64(start.Pid), 10)
		return append(b, `}}}`...)
	}
	if end := event.GetEnd(); end.GetStatus() == "exit status 0" {
		return append(b, `{"event":{"end":{"exited":true,"status":"exit status 0"}}}`...)
	}
	switch from := event.GetData().GetFrom().(type) {
	case *pb.Output_Stdout:
		return appendOutput(b, "stdout", from.Stdout)
	case *pb.Output_Stderr:
		return appendOutput(b, "stderr", from.Stderr)
	case *pb.Output_Pty:
		return appendOutput(b, "pty", from.Pty)
	}
	return nil
}

func appendOutput(b []byte, name string, data []byte) []byte {
	b = append(append(append(b, `{"event":{"data":{"`...), name...), `":"`...)
	return append(base64.StdEncoding.AppendEncode(b, data), `"}}}`...)
}
