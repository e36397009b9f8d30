use plait_text::TextStream;
use proptest::prelude::*;

use crate::seeded;

#[test]
fn text_is_released_as_soon_as_it_is_settled() {
    let mut stream = TextStream::new(&["\n\nUser:".to_owned(), String::new()]);
    assert_eq!(stream.push(b"a\xF0\x9F"), "a");
    assert_eq!(stream.push(b"\x99\x82\xFF"), "🙂\u{FFFD}");
    assert_eq!(stream.push(b"\n\nUs"), "");
    assert_eq!(stream.push(b"e it\n"), "\n\nUse it");
    assert_eq!(stream.push(b"\n\nUser"), "\n");
    assert!(!stream.stopped());
    assert_eq!(stream.push(b": more"), "");
    assert!(stream.stopped());
    assert_eq!(stream.finish(), "");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_cut_gives_the_lossy_text_up_to_the_first_stop(
        tokens in prop::collection::vec(prop::collection::vec(prop::sample::select(&b"aab\xC3\xA9\xF0\x9F\xFF"[..]), 0..4), 0..16),
        stops in prop::collection::vec("[abé\u{FFFD}]{2,4}", 0..3),
    ) {
        let whole = String::from_utf8_lossy(&tokens.concat()).into_owned();
        let first = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
        let mut stream = TextStream::new(&stops);
        let mut text: String = tokens.iter().map(|token| stream.push(token).to_owned()).collect();
        text += stream.finish();
        prop_assert_eq!(text, &whole[..first.map_or(whole.len(), |(_, start)| start)]);
        prop_assert_eq!(stream.stopped(), first.is_some());
    }
}
