//! W3C Trace Context: the `traceparent` and `tracestate` values.

use std::fmt::Display;

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState};
use serde::{Deserialize, Serialize};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The `sampled` and `random-trace-id` flags. Senders must clear the other bits.
const KNOWN_FLAGS: u8 = 0x03;
const BLANKS: [char; 2] = [' ', '\t'];
const MAX_MEMBERS: usize = 32;

/// The ids and state that let another process continue a span's trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceContext {
    trace_id: u128,
    span_id: u64,
    flags: u8,
    state: String,
}

impl TraceContext {
    /// Parses the two W3C values. `None` if `traceparent` is invalid. An invalid `tracestate` is only ignored.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let mut fields = traceparent.trim_matches(BLANKS).splitn(5, '-');
        let mut hex = |digits: usize| {
            let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            let field = fields.next().filter(|field| field.len() == digits && field.bytes().all(is_digit))?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let has_more = fields.next().is_some();
        if version == 0xff || (version == 0 && has_more) || trace_id == 0 || span_id == 0 {
            return None;
        }
        let state = tracestate.and_then(clean_state).unwrap_or_default();
        Some(Self { trace_id, span_id: span_id as u64, flags: flags as u8 & KNOWN_FLAGS, state })
    }

    /// Returns the context of a span, given its stored ids.
    pub fn with_ids(trace_id: &str, span_id: &str) -> Option<Self> {
        Self::parse(&format!("00-{trace_id}-{span_id}-01"), None)
    }

    /// Returns the context of `span`. `None` if no [`Recorder`](crate::Recorder) is installed.
    pub fn of(span: &tracing::Span) -> Option<Self> {
        let context = span.context();
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| Self {
            trace_id: u128::from_be_bytes(ids.trace_id().to_bytes()),
            span_id: u64::from_be_bytes(ids.span_id().to_bytes()),
            flags: ids.trace_flags().to_u8() & KNOWN_FLAGS,
            state: ids.trace_state().header(),
        })
    }

    /// Makes `span`, which must not have been entered yet, a child of this context's span.
    pub fn adopt(&self, span: &tracing::Span) {
        // This fails only where spans are not recorded at all.
        let _ = span.set_parent(Context::new().with_remote_span_context(self.remote()));
    }

    /// Adds a link from `span`, which is in another trace, to this context's span.
    pub fn link_from(&self, span: &tracing::Span) {
        span.add_link(self.remote());
    }

    fn remote(&self) -> SpanContext {
        let members = self.state.split(',').filter_map(|member| member.split_once('='));
        SpanContext::new(
            TraceId::from_bytes(self.trace_id.to_be_bytes()),
            SpanId::from_bytes(self.span_id.to_be_bytes()),
            TraceFlags::new(self.flags),
            true,
            TraceState::from_key_value(members).unwrap_or_default(),
        )
    }

    pub fn trace_id(&self) -> String {
        format!("{:032x}", self.trace_id)
    }

    pub fn span_id(&self) -> String {
        format!("{:016x}", self.span_id)
    }

    /// The environment variables that pass this context to a child process.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let parent = ("TRACEPARENT", format!("00-{}-{}-{:02x}", self.trace_id(), self.span_id(), self.flags));
        let state = (!self.state.is_empty()).then(|| ("TRACESTATE", self.state.clone()));
        std::iter::once(parent).chain(state).collect()
    }
}

pub fn mark_failed(span: &tracing::Span, reason: impl Display) {
    span.set_status(Status::error(reason.to_string()));
}

fn clean_state(state: &str) -> Option<String> {
    let members: Vec<&str> =
        state.split(',').map(|m| m.trim_matches(BLANKS)).filter(|m| !m.is_empty()).collect();
    (members.len() <= MAX_MEMBERS && members.iter().all(|member| is_member(member)))
        .then(|| members.join(","))
}

fn is_member(member: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    member.split_once('=').is_some_and(|(key, value)| {
        key.len() <= 256
            && key.starts_with(plain)
            && key.chars().all(|c| plain(c) || "_-*/@".contains(c))
            && (1..=256).contains(&value.len())
            && value.chars().all(|c| matches!(c, ' '..='~') && c != '=')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const SPAN: &str = "00f067aa0ba902b7";

    fn parse(pattern: &str, state: Option<&str>) -> Option<TraceContext> {
        TraceContext::parse(&pattern.replace('T', TRACE).replace('P', SPAN), state)
    }

    #[test]
    fn valid_parents_are_continued_as_version_zero() {
        for (input, flags) in
            [("00-T-P-00", "00"), ("00-T-P-02", "02"), (" \t00-T-P-01\t ", "01"), ("cc-T-P-ff-more", "03")]
        {
            let expected = [("TRACEPARENT", format!("00-{TRACE}-{SPAN}-{flags}"))];
            assert_eq!(parse(input, None).unwrap().environment(), expected, "{input}");
        }
    }

    #[test]
    fn invalid_parents_restart_the_trace() {
        let zero_trace = format!("00-{:032}-P-01", 0);
        let zero_span = format!("00-T-{:016}-01", 0);
        let upper = format!("00-{}-P-01", TRACE.to_uppercase());
        let simple =
            ["", "cc-T-P-01.more", "00-T-P-01-more", "ff-T-P-01", "0-T-P-01", "00-T0-P-01", "00-T-P-+1"];
        for input in simple.into_iter().chain([&*zero_trace, &*zero_span, &*upper]) {
            assert_eq!(parse(input, None), None, "{input}");
        }
    }

    #[test]
    fn one_bad_member_drops_the_state_but_not_the_parent() {
        let state = |text: &str| parse("00-T-P-01", Some(text)).unwrap().state;
        assert_eq!(state(" a=1 ,,\tb@c= 2"), "a=1,b@c= 2");
        for bad in ["A=1", "a =1", "a.b=1", "@a=1", "a=b=c", "a=,b=3", &["a=1"; 33].join(",")] {
            assert_eq!(state(bad), "", "{bad}");
        }
    }
}
