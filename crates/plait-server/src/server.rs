//! Listening, and stopping in good order.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    pin::pin,
    sync::Arc,
    thread,
    time::Duration,
};

use axum::{Json, Router, middleware::from_fn_with_state, routing::get};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use plait_engine::Engine;
use serde_json::json;
use tokio::{
    net::TcpStream,
    sync::{Semaphore, oneshot},
    time,
};
use tokio_io_timeout::TimeoutWriter;

use crate::{
    Options, Served, api, guard,
    metrics::Metrics,
    page,
    problem::Problem,
    worker::{self, Worker},
};

/// How many requests are parsed and tokenized at once, which bounds the memory for that.
const PREPARING_THREADS: usize = 8;
/// Templates and grammars recurse as deeply as a request is nested.
const STACK_BYTES: usize = 16 << 20;
const REPLAY_SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// How long to wait for file handles to come free, and for last words to reach clients.
const MOMENT: Duration = Duration::from_millis(200);

/// Why a server could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error(
        "other machines could reach {0}; set --api-key, or pass --no-api-key to let anyone there \
         use the model"
    )]
    Exposed(SocketAddr),
    #[error("the API key must be printable ASCII without spaces, and not empty")]
    UnusableKey,
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("the engine stopped unexpectedly")]
    Engine,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A server that has its port. Clients that connect before it runs wait for it.
pub struct Server {
    listener: TcpListener,
    options: Options,
}

/// What all requests share.
pub(crate) struct Shared {
    pub served: Served,
    pub options: Options,
    pub worker: Worker,
    pub metrics: Metrics,
    /// One for each reply that the queue has room for.
    pub places: Arc<Semaphore>,
}

impl Server {
    /// Takes the port, unless the options are unsafe.
    pub fn bind(mut options: Options) -> Result<Self, Error> {
        let address = options.address;
        match &options.api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err(Error::UnusableKey);
            }
            None if !address.ip().is_loopback() && !options.waive_api_key => {
                return Err(Error::Exposed(address));
            }
            _ => {}
        }
        let listener =
            TcpListener::bind(address).map_err(|cause| Error::Listen { address, cause })?;
        listener.set_nonblocking(true)?;
        options.address = listener.local_addr()?;
        Ok(Self { listener, options })
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.options.address
    }

    /// Serves until `stop` completes, lets replies finish, saves the cache, and gives what `stop`
    /// gave. It blocks, and polls `stop` on a Tokio runtime of its own.
    pub fn run<T>(
        self,
        served: Served,
        engine: Engine,
        stop: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(PREPARING_THREADS)
            .thread_stack_size(STACK_BYTES)
            .build()?;
        let (Self { listener, options }, (worker, orders)) = (self, Worker::new());
        let places = Arc::new(Semaphore::new(options.limits.queue.min(Semaphore::MAX_PERMITS)));
        let metrics = Metrics::new(engine.setup());
        let shared = Arc::new(Shared { served, options, worker, metrics, places });
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;

        let ((alive, mut engine_ended), for_engine) = (oneshot::channel::<()>(), shared.clone());
        let engine = thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES).spawn(
            move || {
                let _alive = alive;
                worker::work(engine, orders, &for_engine);
            },
        )?;
        runtime.spawn(keep_saving_replays(shared.clone()));
        let output = runtime.block_on(async {
            let (router, connections) = (routes(&shared), GracefulShutdown::new());
            let mut stop = pin!(stop);
            let output = loop {
                tokio::select! {
                    output = &mut stop => break output,
                    _ = &mut engine_ended => return None,
                    accepted = listener.accept() => match accepted {
                        Ok((socket, _)) => converse(socket, &router, &connections, &shared.options),
                        Err(_) => time::sleep(MOMENT).await,
                    },
                }
            };
            drop(listener);
            let mut drained = pin!(connections.shutdown());
            let is_drained = time::timeout(shared.options.limits.drain, &mut drained).await.is_ok();
            shared.worker.stop();
            let _ = engine_ended.await;
            if !is_drained {
                let _ = time::timeout(MOMENT, drained).await;
            }
            Some(output)
        });
        drop(runtime);
        shared.save_replays();
        engine.join().ok().and(output).ok_or(Error::Engine)
    }
}

fn routes(shared: &Arc<Shared>) -> Router {
    let for_metrics = shared.clone();
    let metrics = get(async move || {
        ([("content-type", "text/plain; version=0.0.4")], for_metrics.metrics.to_string())
    });
    api::routes()
        .merge(page::markdown_route())
        .route("/metrics", metrics)
        .route_layer(from_fn_with_state(shared.clone(), guard::check_key))
        .merge(page::files())
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .fallback(async || Problem::NotFound)
        .method_not_allowed_fallback(async || Problem::WrongMethod)
        .layer(guard::cross_origin())
        .layer(from_fn_with_state(shared.clone(), guard::admit))
        .with_state(shared.clone())
}

/// Answers a connection's requests until it closes, or its client tries the server's patience.
fn converse(socket: TcpStream, router: &Router, connections: &GracefulShutdown, options: &Options) {
    // Otherwise a token would wait for the one before it to be acknowledged.
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(options.limits.patience));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(options.limits.patience)
        .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router.clone()));
    tokio::spawn(connections.watch(connection));
}

async fn keep_saving_replays(shared: Arc<Shared>) {
    while shared.served.replays.is_some() {
        time::sleep(REPLAY_SAVE_INTERVAL).await;
        let shared = shared.clone();
        let _ = tokio::task::spawn_blocking(move || shared.save_replays()).await;
    }
}

impl Shared {
    /// Logs and counts a request that never reached the engine.
    pub fn report_refusal(&self, route: &str, problem: &Problem) {
        let (status, code) = (problem.status().as_u16(), problem.code());
        let detail = match problem {
            Problem::Overflow { tokens, context } => format!(" prompt={tokens} context={context}"),
            Problem::ForeignHost(name) | Problem::ForeignOrigin(name) => format!(" name={name:?}"),
            _ => String::new(),
        };
        self.metrics.count_request(code, None);
        self.options.log.line(format_args!("{route:.100} end={code} status={status}{detail:.200}"));
    }

    fn save_replays(&self) {
        if let Some(Err(error)) = self.served.replays.as_ref().map(|file| file.save()) {
            self.options.log.line(format_args!("note: {error}"));
        }
    }
}
