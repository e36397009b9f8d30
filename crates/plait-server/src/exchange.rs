//! A request's way from its body to its response, whatever the API.

use std::{
    convert::Infallible,
    fmt::{Display, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json,
    body::{Body, Bytes},
    extract::{Request, State},
    http::header::{CACHE_CONTROL, CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::Value;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time,
};

use crate::{
    Served,
    ask::Ask,
    event::Event,
    fields,
    problem::{Problem, Result, require},
    server::Shared,
    task::Task,
};

/// Every chunk of a stream may repeat the model's name.
const MOST_NAME_BYTES: usize = 1024;
/// Events that have piled up are written together, up to about this size.
const CHUNK_BYTES: usize = 64 << 10;

/// One API's side of a request.
pub trait Adapter: Send + Sized + 'static {
    /// The content type of its streams.
    const STREAM_TYPE: &str = "text/event-stream";
    /// Whether a stream reports an overlong prompt as an event, rather than by its status.
    const STREAMS_OVERFLOW: bool = false;

    /// Reads a request. `model` is the name for the response to give.
    fn read(body: &Value, model: String) -> Result<(Ask, Self)>;

    /// Takes an event, and adds to `out` what a stream says about it.
    fn write(&mut self, event: Event, out: &mut Frames);

    /// The response to a request that is not streamed, after all its events.
    fn whole(self) -> Value;
}

/// A stretch of a stream.
#[derive(Default)]
pub struct Frames(String);

impl Frames {
    /// A server-sent event without a name.
    pub fn data(&mut self, data: impl Display) {
        self.line(format_args!("data: {data}\n"));
    }

    /// A server-sent event that is named by its `type`.
    pub fn event(&mut self, data: Value) {
        self.line(format_args!("event: {}", data["type"].as_str().unwrap_or_default()));
        self.data(data);
    }

    pub fn line(&mut self, line: impl Display) {
        writeln!(self.0, "{line}").expect("a string takes any text");
    }
}

/// Answers a request for a reply.
pub async fn answer<A: Adapter>(
    State(shared): State<Arc<Shared>>,
    request: Request,
) -> Result<Response> {
    let route = request.uri().path().to_owned();
    let (sender, mut events) = mpsc::unbounded_channel();
    let logged_route = route.clone();
    let queue = move |shared: &Shared, body: Value, mut places: OwnedSemaphorePermit, received| {
        let model = body["model"].as_str().unwrap_or(&shared.served.name).to_owned();
        require(
            model.len() <= MOST_NAME_BYTES,
            format_args!("model: over {MOST_NAME_BYTES} bytes"),
        )?;
        let (ask, adapter) = A::read(&body, model)?;
        let is_streamed = ask.stream;
        match ask.prepare(&shared.served, shared.options.script.as_ref()) {
            Ok(prepared) => {
                places.merge(take_places(shared, prepared.replies.len().saturating_sub(1))?);
                let _ = sender.send(Event::Opened { prompt_tokens: prepared.prompt_tokens });
                shared.worker.submit(Task::new(
                    logged_route,
                    received,
                    prepared,
                    sender,
                    places,
                ))?;
            }
            Err(problem @ Problem::Overflow { tokens, .. })
                if is_streamed && A::STREAMS_OVERFLOW =>
            {
                shared.report_refusal(&logged_route, &problem);
                let _ = sender.send(Event::Opened { prompt_tokens: tokens });
                let _ = sender.send(Event::Failed(problem));
            }
            Err(problem) => return Err(problem),
        }
        Ok((adapter, is_streamed))
    };
    let (mut adapter, is_streamed) = with_body(&shared, request, queue).await?;
    if is_streamed {
        return Ok(stream(adapter, events, shared.options.limits.heartbeat));
    }
    loop {
        let event = next(&mut events).await;
        if let Event::Failed(problem) = event {
            // The engine's thread has logged it.
            return Ok(crate::api::error_response(&route, &problem));
        }
        let is_last = matches!(event, Event::Finished(_));
        adapter.write(event, &mut Frames::default());
        if is_last {
            return Ok(Json(adapter.whole()).into_response());
        }
    }
}

/// Answers a request that needs its body and some computing, but not the engine.
pub async fn compute(
    shared: &Arc<Shared>,
    request: Request,
    work: fn(&Served, &Value) -> Result<Value>,
) -> Result<Json<Value>> {
    let work = move |shared: &Shared, body, _place, _| work(&shared.served, &body);
    with_body(shared, request, work).await.map(Json)
}

/// Receives a body and takes a place in the queue. Parsing and `work` are then done on another
/// thread, so that a large request delays no stream.
async fn with_body<T: Send + 'static>(
    shared: &Arc<Shared>,
    request: Request,
    work: impl FnOnce(&Shared, Value, OwnedSemaphorePermit, Instant) -> Result<T> + Send + 'static,
) -> Result<T> {
    let limits = shared.options.limits;
    let body = time::timeout(limits.patience, receive(request.into_body(), limits.body_bytes));
    let body = body.await.map_err(|_| Problem::TooSlow)??;
    let (shared, place, received) = (shared.clone(), take_places(shared, 1)?, Instant::now());
    let work = move || work(&shared, fields::parse_body(&body)?, place, received);
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|_| Problem::Failed("the request could not be prepared".into()))?
}

async fn receive(mut body: Body, most_bytes: usize) -> Result<Bytes> {
    match Limited::new(&mut body, most_bytes).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            // Most clients read no response until they have sent everything.
            while let Some(Ok(_)) = body.frame().await {}
            Err(Problem::TooLarge(most_bytes))
        }
        Err(error) => Err(Problem::Invalid(format!("cannot read the body: {error}"))),
    }
}

fn take_places(shared: &Shared, count: usize) -> Result<OwnedSemaphorePermit> {
    let queue = shared.options.limits.queue;
    require(count <= queue, format_args!("the queue holds only {queue} replies"))?;
    shared.places.clone().try_acquire_many_owned(count as u32).map_err(|_| Problem::Busy(queue))
}

type Events = mpsc::UnboundedReceiver<Event>;

async fn next(events: &mut Events) -> Event {
    events.recv().await.unwrap_or(Event::Failed(Problem::Stopping))
}

/// When the client leaves, the body is dropped with `events`, which the engine's thread notices.
fn stream<A: Adapter>(adapter: A, events: Events, heartbeat: Duration) -> Response {
    let chunks = stream::unfold(Some((adapter, events)), move |state| async move {
        let (mut adapter, mut events) = state?;
        let (mut out, mut due) = (Frames::default(), time::Instant::now() + heartbeat);
        let mut is_over = false;
        // Events that an API holds back must not put off the heartbeat.
        while !is_over && (out.0.is_empty() || (!events.is_empty() && out.0.len() < CHUNK_BYTES)) {
            let event = time::timeout_at(due, next(&mut events)).await.unwrap_or_else(|_| {
                due += heartbeat;
                Event::Heartbeat
            });
            is_over = matches!(event, Event::Finished(_) | Event::Failed(_));
            adapter.write(event, &mut out);
        }
        Some((Ok::<_, Infallible>(out.0), (!is_over).then_some((adapter, events))))
    });
    let headers = [(CONTENT_TYPE, A::STREAM_TYPE), (CACHE_CONTROL, "no-cache")];
    // This keeps nginx from collecting the stream.
    (headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response()
}
