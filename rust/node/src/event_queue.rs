//! A reply's unread events. They are bounded in number and, since a picture takes megabytes, in size.

use std::sync::Arc;

use exo_types::generation::GenerationEvent;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// Three of the largest pictures.
const MAX_UNREAD_PICTURE_BYTES: usize = 64 << 20;
const MAX_EVENTS_AT_ONCE: usize = 64;

type Item = (GenerationEvent, Option<OwnedSemaphorePermit>);

pub(crate) struct Sender {
    items: mpsc::Sender<Item>,
    room: Arc<Semaphore>,
    /// Kept for the last event, so that a reply can always end.
    last_slot: mpsc::OwnedPermit<Item>,
}

pub(crate) struct Receiver(mpsc::Receiver<Item>);

/// It takes memory only as it fills.
pub(crate) fn channel(max_events: usize) -> (Sender, Receiver) {
    let (items, receiver) = mpsc::channel(max_events + 1);
    let last_slot = items.clone().try_reserve_owned().expect("a new channel has room");
    let room = Arc::new(Semaphore::new(MAX_UNREAD_PICTURE_BYTES));
    (Sender { items, room, last_slot }, Receiver(receiver))
}

/// Unset for an event that has no picture.
pub(crate) fn picture_bytes(event: &GenerationEvent) -> Option<u32> {
    let image = match event {
        GenerationEvent::Image(image) => image,
        GenerationEvent::ImagePreview(preview) => &preview.image,
        _ => return None,
    };
    Some(image.base64.len().min(MAX_UNREAD_PICTURE_BYTES) as u32)
}

impl Sender {
    /// False if the reader is too far behind, or has gone.
    pub fn try_send(&self, event: GenerationEvent) -> bool {
        let room = picture_bytes(&event).map(|it| self.room.clone().try_acquire_many_owned(it));
        room.transpose().is_ok_and(|room| self.items.try_send((event, room)).is_ok())
    }

    /// Waits for the reader if need be. The event is lost if that has gone.
    pub async fn send(&self, event: GenerationEvent) {
        let room = match picture_bytes(&event) {
            Some(bytes) => self.room.clone().acquire_many_owned(bytes).await.ok(),
            None => None,
        };
        let _ = self.items.send((event, room)).await;
    }

    pub fn finish(self, last: GenerationEvent) {
        self.last_slot.send((last, None));
    }

    /// Returns once the reader has gone.
    pub async fn closed(&self) {
        self.items.closed().await;
    }
}

impl Receiver {
    /// Unset once the sender has gone and all is read. Cancel-safe.
    pub async fn next(&mut self) -> Option<GenerationEvent> {
        self.0.recv().await.map(|(event, _)| event)
    }

    /// As `next`, with the events that are ready behind it. A picture ends the list, so that this
    /// fits a message between nodes.
    pub async fn next_several(&mut self) -> Option<Vec<GenerationEvent>> {
        let mut events = vec![self.next().await?];
        while events.len() < MAX_EVENTS_AT_ONCE
            && events.last().and_then(picture_bytes).is_none()
            && let Ok((event, _)) = self.0.try_recv()
        {
            events.push(event);
        }
        Some(events)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use exo_types::generation::{GeneratedImage, ImageFormat, ImageSize};
    use futures::FutureExt;

    use super::*;

    const SMALL: GenerationEvent = GenerationEvent::Started { prompt_tokens: 1 };

    fn picture(mebibytes: usize) -> GenerationEvent {
        GenerationEvent::Image(GeneratedImage {
            index: 0,
            base64: "A".repeat(mebibytes << 20),
            format: ImageFormat::Png,
            size: ImageSize::DEFAULT,
            seed: 0,
            steps: 1,
            seconds: 0.0,
        })
    }

    fn count_next(receiver: &mut Receiver) -> Option<usize> {
        receiver.next_several().now_or_never().unwrap().map(|events| events.len())
    }

    #[test]
    fn pictures_wait_for_their_reader_and_come_one_at_a_time() {
        let (sender, mut receiver) = channel(100);
        assert!([SMALL, picture(30), picture(30), SMALL].into_iter().all(|it| sender.try_send(it)));
        assert!(!sender.try_send(picture(5)));
        let mut waiting = pin!(sender.send(picture(5)));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(count_next(&mut receiver), Some(2));
        assert!(waiting.now_or_never().is_some());
        assert_eq!([count_next(&mut receiver), count_next(&mut receiver)], [Some(1), Some(2)]);
    }

    #[test]
    fn a_full_queue_still_takes_the_last_event() {
        let (sender, mut receiver) = channel(2);
        assert_eq!([SMALL; 3].map(|event| sender.try_send(event)), [true, true, false]);
        sender.finish(SMALL);
        assert_eq!([count_next(&mut receiver), count_next(&mut receiver)], [Some(3), None]);
    }
}
