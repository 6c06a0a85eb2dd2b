use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::corruption::{damaged, damages};

/// Moves frames from one end to the other, losing, repeating and swapping some.
fn carry(from: &mut Channel, to: &mut Channel, faults: f64, rng: &mut StdRng, now: Instant) {
    let mut frames = std::mem::take(&mut from.outgoing);
    if frames.len() > 1 && rng.gen_bool(faults) {
        let index = rng.gen_range(1..frames.len());
        frames.swap(0, index);
    }
    for (frame, body) in frames {
        let copies = if rng.gen_bool(faults) { 2 * rng.gen_range(0..2) } else { 1 };
        (0..copies).for_each(|_| to.receive("peer", frame.clone(), body.clone(), now));
    }
}

#[test]
fn a_writer_waits_for_a_reader_that_does_not_read() {
    let (now, mut rng) = (Instant::now(), StdRng::seed_from_u64(0));
    let (mut writer, mut reader) = (Channel::new(None, now), Channel::new(None, now));
    let message = Bytes::from(vec![0; 3 * FRAGMENT_BYTES]);
    let mut written = 0;
    for _ in 0..1000 {
        if writer.poll_write(&message, now).is_ready() {
            written += message.len();
        }
        carry(&mut writer, &mut reader, 0.0, &mut rng, now);
        carry(&mut reader, &mut writer, 0.0, &mut rng, now);
    }
    assert!((BUFFER_BYTES / 2..=2 * BUFFER_BYTES).contains(&written), "{written}");
    reader.end_reading();
    carry(&mut reader, &mut writer, 0.0, &mut rng, now);
    assert_eq!(writer.poll_write(&message, now), Poll::Ready(Err(Error::StreamClosed)));
}

#[test]
fn a_data_frame_keeps_its_names_on_the_wire() {
    let frame = Frame::Data { seq: 7, fragment: Fragment::LastPart };
    let wire = r#"{"data":{"seq":7,"piece":"last_part"}}"#;
    assert_eq!(serde_json::to_string(&frame).unwrap(), wire);
}

fn any_frame() -> impl Strategy<Value = Frame> {
    let number = || prop_oneof![0..6u64, Just(u64::MAX), any::<u64>()];
    let fragment = prop::sample::select(vec![Fragment::Part, Fragment::LastPart, Fragment::Finish]);
    let ack = (number(), number(), prop::bool::weighted(0.05), prop::option::of(number()));
    prop_oneof![
        (number(), fragment).prop_map(|(seq, fragment)| Frame::Data { seq, fragment }),
        (number(), number()).prop_map(|(sent, epoch)| Frame::Poll { sent, epoch }),
        ack.prop_map(|(next, limit, reader_gone, gap)| Frame::Ack {
            next,
            limit,
            reader_gone,
            gap
        }),
    ]
}

proptest! {
    #![proptest_config(crate::seeded_cases(200))]

    #[test]
    fn frames_that_make_no_sense_leave_the_accounts_straight(
        frames in prop::collection::vec((any_frame(), 0..FRAGMENT_BYTES + 2), 0..60),
    ) {
        let now = Instant::now();
        let mut channel = Channel::new(None, now);
        for (frame, size) in frames {
            let _ = channel.poll_write(&vec![0; 3 * size].into(), now);
            channel.receive("peer", frame, vec![0; size].into(), now);
            let _ = channel.poll_read();
            let Channel { writing, reading, .. } = &channel;
            prop_assert!(writing.acked <= writing.next && reading.next <= reading.limit);
            prop_assert!(writing.next - writing.acked <= writing.queue.len() as u64);
            prop_assert!(writing.queued_bytes.max(reading.ready_bytes) <= 2 * BUFFER_BYTES);
        }
    }

    #[test]
    fn a_frame_is_read_back_and_a_damaged_one_is_refused_or_harmless(
        frames in prop::collection::vec((any_frame(), damages()), 1..40),
    ) {
        let now = Instant::now();
        let mut channel = Channel::new(None, now);
        for (frame, damages) in frames {
            let wire = serde_json::to_vec(&frame).unwrap();
            prop_assert_eq!(serde_json::from_slice::<Frame>(&wire).unwrap(), frame);
            let Ok(frame) = serde_json::from_slice(&damaged(wire, &damages)) else { continue };
            let _ = channel.poll_write(&vec![0; 2 * FRAGMENT_BYTES].into(), now);
            channel.receive("peer", frame, Bytes::new(), now);
            let Channel { writing, reading, .. } = &channel;
            prop_assert!(writing.acked <= writing.next && reading.next <= reading.limit);
        }
    }

    #[test]
    fn messages_arrive_whole_and_in_order_over_a_faulty_path(
        seed: u64,
        faults in 0.0..0.4,
        sizes in prop::collection::vec(prop_oneof![0..40usize, 0..2 * BUFFER_BYTES], 0..30),
    ) {
        let (mut now, mut rng) = (Instant::now(), StdRng::seed_from_u64(seed));
        let (mut writer, mut reader) = (Channel::new(None, now), Channel::new(None, now));
        let messages: Vec<Bytes> =
            sizes.iter().map(|size| (0..*size).map(|_| rng.r#gen::<u8>()).collect()).collect();
        let (mut written, mut read, mut finished) = (0, Vec::new(), false);
        for _ in 0..20_000 {
            match messages.get(written) {
                Some(message) => {
                    if writer.poll_write(message, now).is_ready() {
                        written += 1;
                    }
                }
                None => writer.end_writing(Fragment::Finish, now),
            }
            carry(&mut writer, &mut reader, faults, &mut rng, now);
            let polled = if rng.gen_bool(0.5) { reader.poll_read() } else { Poll::Pending };
            match polled {
                Poll::Ready(Ok(Some(message))) => read.push(message),
                Poll::Ready(end) => {
                    finished = end.is_ok();
                    break;
                }
                Poll::Pending => {}
            }
            carry(&mut reader, &mut writer, faults, &mut rng, now);
            now += POLL_PERIOD / 2;
            writer.tick(now);
            reader.tick(now);
        }
        prop_assert!(finished);
        prop_assert_eq!(read, messages);
    }
}
