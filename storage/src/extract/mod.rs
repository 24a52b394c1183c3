//! Derives attributes from a raw row: the shapes that cover or are near its location, and the topic of its text.

mod covering;
mod lazy_grid;
mod nearest;
mod plane;
mod topics;
mod training;
mod vocabulary;

pub use self::covering::Covering;
pub use self::nearest::Nearest;
pub use self::topics::{MAX_TOPICS, MAX_WEIGHTS, Topic, TopicModel};
pub use self::training::{Corpus, Training};
