package api

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/dustin/go-humanize"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// maxDetails bounds the faults of one request that an answer lists.
const maxDetails = 10

// problem is an answer in the form of RFC 9457. Word it "what is wrong; what to do".
func problem(status int, format string, args ...any) *huma.ErrorModel {
	return &huma.ErrorModel{Status: status, Title: http.StatusText(status), Detail: fmt.Sprintf(format, args...)}
}

func tooLarge(limit int64) *huma.ErrorModel {
	return problem(http.StatusRequestEntityTooLarge, "the request is larger than the %s that this route takes", humanize.IBytes(uint64(limit)))
}

func unauthorized(reason error) *huma.ErrorModel {
	return problem(http.StatusUnauthorized, "%v; ask an admin of the farm for a token", reason)
}

func writeProblem(w http.ResponseWriter, p *huma.ErrorModel) {
	livewire.WriteFailure(w, &livewire.Failure{Type: p.Type, Title: p.Title, Status: p.Status, Detail: p.Detail})
}

// asProblem decides whose fault a handler's error is.
func (s *server) asProblem(ctx context.Context, err error) *huma.ErrorModel {
	if p, ok := errors.AsType[*huma.ErrorModel](err); ok {
		return p
	}
	switch cause, visit := context.Cause(ctx), visitOf(ctx); {
	case errors.Is(cause, access.ErrRevoked), errors.Is(cause, access.ErrExpired):
		return unauthorized(cause)
	case visit.bodyFault != nil:
		return visit.bodyFault
	case errors.Is(err, orchestrator.ErrKeyReused), errors.Is(err, orchestrator.ErrUnfinished):
		return problem(http.StatusConflict, "%v", err)
	case errors.Is(err, orchestrator.ErrTooManyJobs):
		return problem(http.StatusTooManyRequests, "%v", err)
	case cause == nil:
		visit.fault = err
	}
	return problem(http.StatusServiceUnavailable, "the farm cannot do this at present: %v; try again", err)
}

// wholeDetail makes the detail of huma's own problems say it all, since many clients show nothing else.
func wholeDetail(ctx huma.Context, _ string, body any) (any, error) {
	p, ok := body.(*huma.ErrorModel)
	if !ok {
		return body, nil
	}
	if fault := visitOf(ctx.Context()).bodyFault; fault != nil && fault.Status == p.Status {
		return fault, nil
	}
	if len(p.Errors) > 0 {
		p.Errors = p.Errors[:min(len(p.Errors), maxDetails)]
		faults := make([]string, len(p.Errors))
		for i, fault := range p.Errors {
			fault.Value = nil // which may be the whole body
			faults[i] = strings.TrimPrefix(fault.Location+": "+fault.Message, ": ")
		}
		p.Detail += ": " + strings.Join(faults, "; ")
	}
	return p, nil
}
