//! Requests to the c10d store. The byte before each chooses its client and its protocol.

#![no_main]

use rankrun_store::request::{Protocol, Unreadable, parse};
use rankrun_store::table::Table;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut table, mut unread) = (Table::default(), bytes);
    while let [choice, rest @ ..] = unread {
        let protocol =
            [Protocol::Current, Protocol::Old, Protocol::Oldest][usize::from(choice % 3)];
        let Ok((request, length)) = parse(rest, protocol) else {
            return;
        };
        assert_eq!(
            parse(&rest[..length - 1], protocol),
            Err(Unreadable::Incomplete)
        );
        let client = u64::from(choice % 4);
        if table.apply(client, request, &mut Vec::new()).is_err() {
            table.forget(client);
        }
        unread = &rest[length..];
    }
});
