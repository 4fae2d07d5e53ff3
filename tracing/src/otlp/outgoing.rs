//! Converts spans to an OTLP export request.

use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1 as proto;
use serde_json::Value;

use crate::{Origin, Span, SpanEvent, SpanLink};

/// Builds an export request. A span that is still running gets the current time as its end.
pub(super) fn request(spans: &[Span]) -> ExportTraceServiceRequest {
    let version = env!("CARGO_PKG_VERSION");
    let resource = [("service.name", "belay"), ("service.version", version)];
    let own = Origin {
        resource: resource.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect(),
        scope: "belay".to_owned(),
        scope_version: version.to_owned(),
    };
    let group = |spans: &[Span]| {
        let origin = spans[0].origin.as_deref().unwrap_or(&own);
        let scope = InstrumentationScope {
            name: origin.scope.clone(),
            version: origin.scope_version.clone(),
            ..Default::default()
        };
        proto::ResourceSpans {
            resource: Some(Resource { attributes: pairs(origin.resource.iter()), ..Default::default() }),
            scope_spans: vec![proto::ScopeSpans {
                scope: Some(scope),
                spans: spans.iter().map(convert).collect(),
                ..Default::default()
            }],
            ..Default::default()
        }
    };
    ExportTraceServiceRequest {
        resource_spans: spans.chunk_by(|a, b| a.origin == b.origin).map(group).collect(),
    }
}

fn convert(span: &Span) -> proto::Span {
    let (id, time) =
        (|text: &str| hex::decode(text).unwrap_or_default(), |time: Timestamp| time.as_nanosecond() as u64);
    let event = |event: &SpanEvent| proto::span::Event {
        time_unix_nano: time(event.time),
        name: event.name.clone(),
        attributes: pairs(event.attributes.iter()),
        ..Default::default()
    };
    let link = |link: &SpanLink| proto::span::Link {
        trace_id: id(&link.trace_id),
        span_id: id(&link.span_id),
        attributes: pairs(link.attributes.iter()),
        ..Default::default()
    };
    proto::Span {
        trace_id: id(&span.trace_id),
        span_id: id(&span.span_id),
        parent_span_id: id(span.parent_span_id.as_deref().unwrap_or_default()),
        trace_state: span.trace_state.clone().unwrap_or_default(),
        name: span.name.clone(),
        kind: span.kind as i32,
        start_time_unix_nano: time(span.start),
        end_time_unix_nano: time(span.end.unwrap_or_else(Timestamp::now)),
        attributes: pairs(span.attributes.iter()),
        events: span.events.iter().map(event).collect(),
        links: span.links.iter().map(link).collect(),
        status: Some(proto::Status {
            message: span.status_message.clone().unwrap_or_default(),
            code: span.status as i32,
        }),
        ..Default::default()
    }
}

fn pairs<'a>(named: impl Iterator<Item = (&'a str, &'a Value)>) -> Vec<KeyValue> {
    named
        .map(|(name, own)| KeyValue { key: name.to_owned(), value: Some(value(own)), ..Default::default() })
        .collect()
}

fn value(own: &Value) -> AnyValue {
    use any_value::Value as Any;
    let value = match own {
        Value::Null => None,
        Value::Bool(flag) => Some(Any::BoolValue(*flag)),
        Value::Number(number) => number.as_i64().map(Any::IntValue).or(number.as_f64().map(Any::DoubleValue)),
        Value::String(text) => Some(Any::StringValue(text.clone())),
        Value::Array(items) => {
            Some(Any::ArrayValue(ArrayValue { values: items.iter().map(value).collect() }))
        }
        Value::Object(fields) => Some(Any::KvlistValue(KeyValueList {
            values: pairs(fields.iter().map(|(name, field)| (&**name, field))),
        })),
    };
    AnyValue { value }
}
