use muster_core::model::allowance::{Account, Allowance, ScanShare};
use muster_core::time::{Time, hours, minutes, seconds};

const NOW: Time = Time(1_800_000_000_000);

fn blocked(credential: u32) -> Account {
    let mut account = Account::default();
    account.adopt(credential);
    account.block(minutes(30), NOW);
    account
}

#[test]
fn points_and_blocks_from_before_the_clock_was_set_back_hold_nothing_up() {
    let mut allowance = Allowance { accounts: [("acme".into(), blocked(1))].into(), ..Allowance::default() };
    allowance.scan_points.spend(900, NOW);
    let state = |now| (allowance.scan_share(900, 1, 0, 0, now).points, allowance.blocked_until("acme", now));

    assert_eq!(state(NOW - seconds(2)), (0, Some(NOW + minutes(30))));
    assert_eq!(state(NOW - minutes(10)), (360, None));
    assert_eq!(state(NOW + hours(7)), (360, None));
}

#[test]
fn launches_that_take_all_they_may_leave_each_scan_its_minimum_for_the_overdue_repositories() {
    let mut allowance = Allowance::default();
    allowance.scan_points.spend(60, NOW - seconds(59));
    let of_launches = allowance.points_for_launches(900, NOW);

    assert_eq!(of_launches, 735);
    assert_eq!(
        allowance.scan_share(900, 1, of_launches, 500, NOW),
        ScanShare { points: 60, for_overdue: 60 }
    );
    assert_eq!(allowance.scan_share(900, 1, 100, 0, NOW), ScanShare { points: 360, for_overdue: 0 });
}

#[test]
fn a_new_credential_is_free_of_the_old_ones_block_in_whichever_order_instances_merge() {
    let old = blocked(9);
    let mut new = old;
    new.adopt(2);
    for (mut one, other) in [(old, new), (new, old)] {
        one.merge(&other);
        assert_eq!((one.credential, one.blocked_until(NOW)), (2, None));
    }
}

#[test]
fn the_accounts_of_very_many_installations_are_bounded_and_the_blocked_ones_stay() {
    let idle = Account { limit: 5000, remaining: 4000, resets_at: NOW + hours(1), ..Account::default() };
    let mut many = Allowance::default();
    many.accounts.extend((0..3000).map(|number| (format!("owner-{number}"), idle)));
    many.accounts.insert("zealous".into(), blocked(1));
    let mut shared = Allowance::default();
    shared.merge_accounts(&many);

    assert!(shared.accounts.len() <= 200 && shared.blocked_until("zealous", NOW).is_some());
}
