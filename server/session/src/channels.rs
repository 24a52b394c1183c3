//! Who listens on which channel, and what each listener has not been sent yet.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use stardb_cluster::Notification;
use stardb_query::results::Message;
use stardb_types::{Code, Error, Result};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// A listener with more than this waiting is cut off.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// About what a notification takes besides its payload.
const OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
struct Waiting {
    notifications: VecDeque<Arc<Notification>>,
    bytes: usize,
    /// Why notifications have been lost.
    loss: Option<Error>,
}

/// One session's notifications, in the order in which they were sent.
pub struct Mailbox {
    waiting: Mutex<Waiting>,
    arrived: Notify,
    /// Cancelled when the session's user is dropped.
    login: CancellationToken,
}

fn bytes_of(notification: &Notification) -> usize {
    notification.payload.len() + OVERHEAD_BYTES
}

impl Mailbox {
    pub(crate) fn new(login: CancellationToken) -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), arrived: Notify::new(), login })
    }

    /// Drops the unsent notifications of the channels that the session has left.
    pub(crate) fn forget(&self, has_left: impl Fn(&str) -> bool) {
        let mut waiting = self.waiting.lock();
        waiting.notifications.retain(|notification| !has_left(&notification.channel));
        waiting.bytes = waiting.notifications.iter().map(|notification| bytes_of(notification)).sum();
    }

    /// Takes all the parts of a message, or none.
    fn deliver(&self, notifications: &[Arc<Notification>]) {
        let mut waiting = self.waiting.lock();
        if waiting.bytes > MAX_WAITING_BYTES {
            let error = Code::ConfigurationLimitExceeded
                .error("terminating connection because it reads its notifications too slowly");
            let loss = Some(error.detail(format_args!("More than {} MB were waiting.", MAX_WAITING_BYTES >> 20)));
            *waiting = Waiting { loss, ..Waiting::default() };
        } else if waiting.loss.is_none() {
            waiting.bytes += notifications.iter().map(|notification| bytes_of(notification)).sum::<usize>();
            waiting.notifications.extend(notifications.iter().cloned());
        }
        self.arrived.notify_one();
    }

    /// The oldest notification, or the error that must end the session because some were lost.
    pub(crate) fn pop(&self) -> Result<Option<Arc<Notification>>> {
        let mut waiting = self.waiting.lock();
        if let Some(loss) = waiting.loss.as_ref().filter(|_| waiting.notifications.is_empty()) {
            return Err(loss.clone());
        } else if !waiting.notifications.is_empty() && self.login.is_cancelled() {
            return Err(Code::InvalidAuthorization.error("terminating connection because its user has been dropped"));
        }
        let oldest = waiting.notifications.pop_front();
        waiting.bytes -= oldest.as_ref().map_or(0, |notification| bytes_of(notification));
        Ok(oldest)
    }

    /// Resolves when there may be something to [`pop`](Self::pop).
    pub async fn changed(&self) {
        self.arrived.notified().await;
    }
}

#[derive(Default)]
pub(crate) struct Channels(Mutex<HashMap<String, HashMap<i32, Arc<Mailbox>>>>);

impl Channels {
    pub fn listen(&self, channel: &str, process_id: i32, mailbox: &Arc<Mailbox>) {
        self.0.lock().entry(channel.to_owned()).or_default().insert(process_id, mailbox.clone());
    }

    pub fn unlisten(&self, channel: &str, process_id: i32) {
        let mut channels = self.0.lock();
        if let Some(listeners) = channels.get_mut(channel) {
            listeners.remove(&process_id);
            if listeners.is_empty() {
                channels.remove(channel);
            }
        }
    }

    pub fn has_listeners(&self, channel: &str) -> bool {
        self.0.lock().contains_key(channel)
    }

    pub fn for_each_channel(&self, visit: &mut dyn FnMut(&str)) {
        self.0.lock().keys().for_each(|channel| visit(channel));
    }

    /// Ends every listener's session, once it has been sent what was waiting, because this node has missed
    /// notifications.
    pub fn cut_off_all(&self) {
        let error = Code::AdminShutdown
            .error("terminating connection because this node has missed some of the cluster's notifications")
            .hint("Listen again, and catch up from star.messages.");
        for mailbox in self.0.lock().values().flat_map(HashMap::values) {
            mailbox.waiting.lock().loss.get_or_insert_with(|| error.clone());
            mailbox.arrived.notify_one();
        }
    }

    /// Sends a continuous query's message.
    pub fn send_message(&self, channel: &str, message: &Message) {
        if self.has_listeners(channel) {
            let notification =
                |part: &String| Notification { process_id: 0, channel: channel.to_owned(), payload: part.clone() };
            self.send(message.parts.iter().map(notification));
        }
    }

    /// Sends notifications so that nothing comes between them.
    pub fn send(&self, notifications: impl IntoIterator<Item = Notification>) {
        let notifications: Vec<_> = notifications.into_iter().map(Arc::new).collect();
        if notifications.is_empty() {
            return;
        }
        let channels = self.0.lock();
        for run in notifications.chunk_by(|a, b| a.channel == b.channel) {
            channels
                .get(&run[0].channel)
                .into_iter()
                .flat_map(HashMap::values)
                .for_each(|mailbox| mailbox.deliver(run));
        }
    }
}
