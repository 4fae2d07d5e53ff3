//! Runs jobs in the background, so that drawing never waits. A new query cancels the older one of the same kind.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_base::error::{Error, ErrorKind};
use belay_base::progress::{Progress, Reporter};
use belay_base::sys::heap::share_memory_between_threads;
use belay_engine::diff_drivers::Drivers;
use belay_history::sandbox::{Engine, Sandbox};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedSender;

use super::link::{Link, Order};
use super::state::{Errand, Event, Operation, Query};

/// Allows a new job to start while the cancelled one before it is still finishing.
const JOBS_PER_KIND: usize = 2;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// The dashboard stays open for long, and reads few objects twice.
const CACHED_BYTES: usize = 2 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Workers {
    engine: Engine,
    drivers: Drivers,
    events: UnboundedSender<Event>,
    queries: HashMap<Discriminant<Query>, (Arc<Semaphore>, Arc<Handle>)>,
    operation: Option<Arc<Handle>>,
    terminal: Option<Link>,
    /// The queue of errands, and the thread that works through it.
    errands: (Sender<(Sandbox, Errand)>, JoinHandle<()>),
    /// The queue of the one thread that colours syntax. A grammar keeps a megabyte for each thread that has used it.
    colouring: Sender<Job>,
}

type Job = Box<dyn FnOnce() + Send>;

/// Runs `work` on a new thread with a low priority, so that it never takes the processor from drawing.
fn in_background(work: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        belay_base::sys::processes::lower_thread_priority();
        work();
    });
}

/// Lets a job send events to the dashboard, and see whether it has been cancelled.
struct Handle {
    events: UnboundedSender<Event>,
    is_cancelled: AtomicBool,
    /// When progress was last shown. `None` for a query, which shows none.
    shown: Option<Mutex<Instant>>,
}

impl Handle {
    /// Ignores a failure to send, which only happens while the dashboard is closing.
    fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

impl Reporter for Handle {
    fn notice(&self, text: &str) {
        self.send(Event::Notice(text.to_owned()));
    }

    fn progress(&self, progress: Progress<'_>) {
        if let Some(mut shown) =
            self.shown.as_ref().and_then(Mutex::try_lock).filter(|shown| shown.elapsed() > PROGRESS_INTERVAL)
        {
            *shown = Instant::now();
            self.send(Event::Progress(progress.activity.to_owned(), progress.done, progress.total));
        }
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

fn crashed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("belay has a bug: {error}"))
        .with_hint("saved checkpoints are not affected")
}

impl Workers {
    /// Creates the workers, and starts a thread that polls the store for changes, since other processes write to it.
    pub(super) fn start(engine: &Engine, drivers: Drivers, events: &UnboundedSender<Event>) -> Self {
        share_memory_between_threads();
        engine.store.limit_cache(CACHED_BYTES);
        let (watched, changes) = (engine.clone(), events.clone());
        let versions = move || (watched.timeline_version().unwrap_or(0), watched.span_version().unwrap_or(0));
        let mut known = versions();
        std::thread::spawn(move || {
            while !changes.is_closed() {
                std::thread::sleep(POLL_INTERVAL);
                let found = versions();
                let [timeline, spans] = [found.0 != known.0, found.1 != known.1];
                known = found;
                (timeline || spans).then(|| changes.send(Event::StoreChanged { timeline, spans }).ok());
            }
        });
        let ((queue, pending), results) = (channel::<(Sandbox, Errand)>(), events.clone());
        let errands = std::thread::spawn(move || {
            pending.iter().for_each(|(sandbox, errand)| _ = results.send(Event::Stored(errand.run(&sandbox))))
        });
        let (colouring, jobs) = channel::<Job>();
        in_background(move || jobs.iter().for_each(|job| job()));
        Self {
            engine: engine.clone(),
            drivers,
            colouring,
            errands: (queue, errands),
            events: events.clone(),
            queries: HashMap::new(),
            operation: None,
            terminal: None,
        }
    }

    fn handle(&self, shown: Option<Mutex<Instant>>) -> Arc<Handle> {
        Arc::new(Handle { events: self.events.clone(), is_cancelled: AtomicBool::new(false), shown })
    }

    pub(super) fn query(&mut self, query: Query) {
        let (engine, handle, kind) = (self.engine.clone(), self.handle(None), discriminant(&query));
        let drivers = self.drivers.clone();
        let queue = matches!(query, Query::Colours(..)).then(|| self.colouring.clone());
        let places = self.queries.remove(&kind).map_or_else(
            || Arc::new(Semaphore::new(JOBS_PER_KIND)),
            |(places, older)| {
                older.cancel();
                places
            },
        );
        self.queries.insert(kind, (Arc::clone(&places), Arc::clone(&handle)));
        tokio::spawn(async move {
            let _place = places.acquire().await;
            let job = Arc::clone(&handle);
            let run = move || {
                let send = |event| {
                    if !job.is_cancelled() {
                        job.send(event);
                    }
                };
                (!job.is_cancelled()).then(|| query.run(&engine, &drivers, &(Arc::clone(&job) as _), &send))
            };
            let (finished, ended) = tokio::sync::oneshot::channel();
            let work = move || _ = finished.send(std::panic::catch_unwind(AssertUnwindSafe(run)).map(drop));
            match queue {
                Some(queue) => _ = queue.send(Box::new(work)),
                None => in_background(work),
            }
            if let Ok(Err(panic)) = ended.await {
                let message = panic
                    .downcast_ref::<String>()
                    .map(String::as_str)
                    .or(panic.downcast_ref::<&str>().copied());
                handle.notice(&crashed(message.unwrap_or("a query failed")).to_string());
            }
        });
    }

    pub(super) fn operate(&mut self, operation: Operation) {
        let (engine, handle) = (self.engine.clone(), self.handle(Some(Mutex::new(Instant::now()))));
        self.operation = Some(Arc::clone(&handle));
        tokio::spawn(async move {
            let (reporter, job) = (Arc::clone(&handle) as _, Arc::clone(&handle));
            let outcome = tokio::task::spawn_blocking(move || {
                operation.run(&engine, &reporter, &|event| job.send(event))
            })
            .await;
            handle.send(Event::Finished(outcome.unwrap_or_else(|error| Err(crashed(&error)))));
        });
    }

    pub(super) fn order(&mut self, order: Order) {
        match (order, &self.terminal) {
            (Order::Attach(mut wanted), _) => {
                wanted.sandbox = wanted.sandbox.with_reporter(self.handle(None));
                self.terminal = Some(Link::open(*wanted, self.events.clone()));
            }
            (Order::Detach, _) | (_, None) => self.terminal = None,
            (order, Some(link)) => link.send(order),
        }
    }

    pub(super) fn queue(&self, sandbox: Sandbox, errand: Errand) {
        // The thread takes errands for as long as the queue exists.
        let _ = self.errands.0.send((sandbox, errand));
    }

    /// Waits for the errands that are left.
    pub(super) fn finish(self) {
        let (queue, thread) = self.errands;
        drop(queue);
        let _ = thread.join();
    }

    pub(super) fn cancel_operation(&self) {
        self.operation.iter().for_each(|handle| handle.cancel());
    }
}
