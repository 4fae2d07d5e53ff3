//! `belay trace`, and the live export of every command's spans.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_environment as environment;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::telemetry::{add_spans, export_problem, start_receiver};
use belay_tracing::{Encoding, Protocol, Recorder, TraceSummary};
use belay_view::Row;
use belay_view::waterfall::{Scale, Trace};
use belay_view::words::{age, count, duration};
use jiff::Timestamp;
use serde_json::json;

use super::Session;
use super::args::{TraceCommand, TraceExport, TraceFormat};

/// OTLP's standard ports for HTTP and for gRPC. belay accepts both protocols on each.
const PORTS: [u16; 2] = [4318, 4317];

pub(super) fn run(session: &Session, command: TraceCommand) -> Result<()> {
    let (console, now) = (&session.console, Timestamp::now());
    match command {
        TraceCommand::Export(args) => export(session, &args)?,
        TraceCommand::Import { operands } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            import(session, &of.sandbox, operands.next("FILE")?.as_ref())?
        }
        TraceCommand::Serve { sandbox, listen } => serve(session, &session.find(&sandbox.name)?, &listen)?,
        TraceCommand::Ls(named) => {
            let traces = session.find(&named.name)?.traces()?;
            if let Some(problem) = export_problem(&session.engine)
                .filter(|_| matches!(environment::collector(None, None), Ok(Some(_))))
            {
                console.warn(&format!("the last live export failed: {problem}"));
            }
            let row = |trace: &TraceSummary| {
                let started = format!("{} ago", age(trace.start, now));
                [
                    trace.trace_id.clone(),
                    started,
                    duration(trace.duration_ms),
                    trace.spans.to_string(),
                    trace.name.clone(),
                ]
                .map(Row::plain)
            };
            console.result(&traces, || {
                console.table(["TRACE", "STARTED", "TOOK", "SPANS", "NAME"], traces.iter().map(row))
            });
        }
        TraceCommand::Show { trace_id } => {
            let spans = session.engine.trace(&trace_id)?;
            console.result(&spans, || {
                let trace = Trace::new(spans.clone());
                let scale = Scale { start: 0.0, length: trace.length(now), now, width: console.columns() };
                console.line(Trace::ruler(scale, &console.palette));
                (0..trace.nodes.len())
                    .for_each(|index| console.line(trace.row(index, false, false, scale, &console.palette)));
            });
        }
    }
    Ok(())
}

pub(super) fn export_live(engine: &Engine, recorder: &Recorder) -> Result<()> {
    if let Some(mut export) = environment::collector(None, None)?
        .map(|collector| belay_history::telemetry::export_live(engine, collector))
    {
        recorder.observe(move |sandbox| export.follow(sandbox));
    }
    Ok(())
}

fn export(session: &Session, args: &TraceExport) -> Result<()> {
    let (console, sandbox) = (&session.console, session.find(&args.sandbox.name)?);
    let ids = match &args.trace {
        Some(id) => vec![id.clone()],
        None => sandbox.traces()?.into_iter().map(|trace| trace.trace_id).collect(),
    };
    let spans = ids.iter().map(|id| session.engine.trace(id)).collect::<Result<Vec<_>>>()?.concat();
    let protocol = args.format.map(|format| match format {
        TraceFormat::Json => Protocol::HttpJson,
        TraceFormat::Protobuf => Protocol::HttpProtobuf,
        TraceFormat::Grpc => Protocol::Grpc,
    });
    let collector = args
        .endpoint
        .as_deref()
        .map(|endpoint| environment::collector(Some(endpoint), protocol))
        .transpose()?
        .flatten();
    let is_text_only =
        args.output.is_none() && (console.is_json() || std::io::IsTerminal::is_terminal(&std::io::stdout()));
    let usage = |message: &str, hint: &str| Err(Error::new(ErrorKind::Usage, message).with_hint(hint));
    let (to, rejected) = match (collector, args.format) {
        (Some(collector), _) => {
            let rejected = collector.send(&spans).map_err(|problem| Error::new(ErrorKind::Io, problem))?;
            (collector.address().to_owned(), rejected)
        }
        (None, Some(TraceFormat::Grpc)) => return usage("gRPC is for a collector", "give --endpoint"),
        (None, Some(TraceFormat::Protobuf)) if is_text_only => {
            return usage("protobuf is not text", "give --output");
        }
        (None, format) => {
            let encoding =
                if format == Some(TraceFormat::Protobuf) { Encoding::Protobuf } else { Encoding::Json };
            session.deliver(&encoding.encode(&spans), args.output.as_deref())?;
            let Some(path) = &args.output else { return Ok(()) };
            (path.display().to_string(), 0)
        }
    };
    if rejected > 0 {
        console.warn(&format!("the collector rejected {}", count(rejected as usize, "span")));
    }
    console.result(
        &json!({"traces": ids.len(), "spans": spans.len(), "rejected": rejected, "to": to}),
        || {
            console.say(format!(
                "exported {} of {} to {to}",
                count(spans.len(), "span"),
                count(ids.len(), "trace")
            ))
        },
    );
    Ok(())
}

fn import(session: &Session, sandbox: &Sandbox, file: &Path) -> Result<()> {
    let (console, action) = (&session.console, format!("import {}", file.display()));
    let read = match file.to_str() {
        Some("-") => belay_tracing::read_file(std::io::stdin()),
        _ => belay_tracing::read_file(std::fs::File::open(file).doing(&action)?),
    };
    let batch = read.map_err(std::io::Error::other).doing(&action)?;
    if batch.spans.is_empty() && batch.rejected == 0 {
        return Err(Error::new(ErrorKind::Io, format!("cannot {action}: it has no spans"))
            .with_hint("belay keeps traces, and no logs or metrics"));
    }
    let (found, rejected) = (batch.spans.len(), batch.rejected);
    let added = add_spans(sandbox, batch.spans)?;
    if rejected > 0 {
        console.warn(&format!("left out for want of valid ids: {}", count(rejected, "span")));
    }
    console.result(
        &json!({"sandbox": sandbox.name(), "spans": added, "known": found - added, "rejected": rejected}),
        || {
            let known =
                if found > added { format!("; {} were there already", found - added) } else { String::new() };
            console.say(format!("added {} to {}{known}", count(added, "span"), sandbox.name()))
        },
    );
    Ok(())
}

/// Receives spans for the sandbox until a signal arrives.
fn serve(session: &Session, sandbox: &Sandbox, chosen: &[SocketAddr]) -> Result<()> {
    let (console, total) = (&session.console, Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&total);
    let receiver =
        Arc::new(start_receiver(sandbox, move |added| _ = counted.fetch_add(added, Ordering::Relaxed))?);
    let bind = |address: SocketAddr| {
        let listener = TcpListener::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        listener
            .doing(format_args!("listen on {address}"))
            .map_err(|error| error.with_hint("choose another with --listen"))
    };
    let wanted =
        if chosen.is_empty() { &PORTS.map(|port| ([127, 0, 0, 1], port).into())[..] } else { chosen };
    let (addresses, listeners): (Vec<_>, Vec<_>) = wanted.iter().copied().map(bind).collect::<Result<_>>()?;
    for listener in listeners {
        let receiver = Arc::clone(&receiver);
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|connection| receiver.serve(connection))
        });
    }
    if addresses.iter().any(|address| !address.ip().is_loopback()) {
        console.warn("whoever reaches that address can add spans");
    }
    console.result(&json!({"sandbox": sandbox.name(), "listening": addresses}), || {
        let listed: Vec<String> = addresses.iter().map(ToString::to_string).collect();
        console.say(format!("receiving spans for {} on {}", sandbox.name(), listed.join(" and ")));
        console.aside(format!("export OTEL_EXPORTER_OTLP_ENDPOINT=http://{}", listed[0]));
    });
    console.flush();
    let mut onward = environment::collector(None, None)
        .ok()
        .flatten()
        .map(|collector| belay_history::telemetry::export_live(&session.engine, collector));
    onward.iter_mut().for_each(|export| export.follow(sandbox.name().as_str()));
    while !session.engine.is_cancelled() {
        std::thread::sleep(Duration::from_millis(100));
    }
    console.tell(Row::plain(format!("received {}", count(total.load(Ordering::Relaxed), "span"))));
    Ok(())
}
