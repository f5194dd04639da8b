package guard

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"mime/multipart"
	"net/http"
	"net/url"
	"os"
)

const (
	formType      = "application/x-www-form-urlencoded"
	multipartType = "multipart/form-data"

	// maxParts is mime/multipart's own limit for a parsed form.
	maxParts = 1000
)

// form returns the value of a form field. Binders differ on whether the body
// or the query comes first, so where both have the field they must agree.
func (in *input) form(f *field) (string, error) {
	var err error
	switch mediaType, params := in.mediaType(); {
	case mediaType == multipartType:
		if in.formValues == nil {
			in.formValues, err = in.multipart(f, params["boundary"])
		}
		if err == nil && !in.formValues.Has(f.Name) { // multipart binders ignore the query
			err = f.Refuse("is missing")
		}
	case mediaType == formType:
		if in.formValues == nil {
			in.formValues, err = in.urlencoded(f)
		}
	case in.hasBody() && in.r.ContentLength != 0:
		err = f.Refuse("needs Content-Type " + formType + " or " + multipartType)
	}
	if err != nil {
		return "", err
	}
	return f.from(in.formValues, in.query())
}

func (in *input) urlencoded(f *field) (url.Values, error) {
	if in.r.PostForm != nil { // earlier middleware parsed it, and binders will reuse that
		return in.r.PostForm, nil
	}
	if m := in.r.Method; m != http.MethodPost && m != http.MethodPut && m != http.MethodPatch {
		return nil, nil // net/http, and so every binder, ignores this body
	}
	body, err := in.bytes(f)
	if err != nil {
		return nil, err
	}
	values, err := url.ParseQuery(string(body))
	if err != nil {
		return nil, f.Refuse("is in a malformed form: percent-encode each % and ; and send at most 10,000 fields")
	}
	return values, nil
}

// multipart returns the fields that are not files. It reads to the end, since
// a later part could repeat a field, and keeps what it read for the handler.
func (in *input) multipart(f *field, boundary string) (url.Values, error) {
	switch {
	case in.r.MultipartForm != nil:
		return in.r.MultipartForm.Value, nil
	case !in.hasBody():
		return nil, nil
	case in.r.ContentLength > in.maxUpload:
		return nil, &tooLarge{f.String(), in.maxUpload}
	}
	kept := spool{room: in.maxBody}
	body := io.TeeReader(http.MaxBytesReader(nil, in.r.Body, in.maxUpload), &kept)
	values, err := textParts(multipart.NewReader(body, boundary), in.maxBody)
	if err == nil {
		_, err = io.Copy(io.Discard, body)
	}
	in.spill, in.read = kept.file, true
	in.replay(kept.reader(), in.r.Body)
	switch {
	case kept.err != nil:
		return nil, fmt.Errorf("cannot keep the upload for the handler: %w", kept.err)
	case errors.Is(err, multipart.ErrMessageTooLarge):
		return nil, f.Refuse(fmt.Sprintf("is in a form with more than %d parts, or with oversized part headers", maxParts))
	case err != nil:
		return nil, unreadable(f, "is in a multipart body that is malformed or cut short", err)
	}
	return values, nil
}

func textParts(parts *multipart.Reader, limit int64) (url.Values, error) {
	values := url.Values{}
	room := limit
	for range maxParts + 1 {
		part, err := parts.NextPart()
		if err == io.EOF { //nolint:errorlint // a wrapped EOF is a body cut short
			return values, nil
		}
		if err != nil {
			return nil, err
		}
		if part.FileName() != "" {
			continue
		}
		name := part.FormName()
		text, err := io.ReadAll(io.LimitReader(part, room))
		if err != nil {
			return nil, err
		}
		if room -= int64(len(name) + len(text)); room <= 0 {
			return nil, &http.MaxBytesError{Limit: limit}
		}
		values.Add(name, string(text))
	}
	return nil, multipart.ErrMessageTooLarge
}

// spool keeps the first bytes in memory and the rest in a temporary file.
type spool struct {
	room int64
	head bytes.Buffer
	file *os.File
	err  error
}

func (s *spool) Write(p []byte) (n int, err error) {
	if s.room -= int64(len(p)); s.room >= 0 {
		return s.head.Write(p)
	}
	if s.file == nil && s.err == nil {
		s.file, s.err = os.CreateTemp("", "routelock-")
	}
	if s.err == nil {
		n, s.err = s.file.Write(p)
	}
	return n, s.err
}

func (s *spool) reader() io.Reader {
	if s.file == nil {
		return &s.head
	}
	return io.MultiReader(&s.head, io.NewSectionReader(s.file, 0, math.MaxInt64))
}
