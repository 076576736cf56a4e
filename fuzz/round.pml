// The commit rule of hive.h's section `round_commit`, for the spin model checker: one attempt of a round.
// A member's steps are named after the hivei_round_ functions that carry them out.
//
// States: RUNNING -> COMMITTED, or GOING_AGAIN (in a new attempt with fewer members), or FAILED.
// Votes of a running member: NONE -> WHOLE -> AGAIN, or NONE -> AGAIN.
//
// A member begins in a star, where only the hub, member 0, hears its vote and is heard by it. It
// turns to a mesh at its first blame, or at any time by its heartbeat. One that commits in a star
// tells nobody, unless it is the hub, but its node answers whoever asks, until it exits. A member
// that is whole and has lost its quorum therefore waits for a hub that blames nobody.
//
//   view      [vote, blames]                   sent on every change
//   refusal   a field of a view                from a reducer, to the member that sent it a NaN
//   decision  [commit | again | out, blames]   carried by a channel's close
//
// Blames list the members that the author no longer listens to:
//
//   GONE        its link failed or fell silent, or it left
//   ABSENT      its node knows no such round: it hasn't begun, or has ended, or has restarted
//   NOT_FINITE  it has said itself that it was refused, and left before it voted
//
// The members not blamed have a quorum when they outnumber the blamed, not counting those with
// NOT_FINITE. If one of the blamed is ABSENT, a tie goes to the side with the earliest member. A
// quorum in which all blame the same others commits if all vote WHOLE, and goes again if all vote
// AGAIN.
//
// Checked at every decision:
//   1. Whoever commits has the whole result.
//   2. Nobody commits while anybody goes again.
//   3. Members may go again under different plans, but at most one plan gets enough of them for a
//      quorum. So, attempt by attempt, a round has at most one result.
// Checked under -DFAULTS, when the faults are spent and nothing more can happen:
//   4. Every member has ended.
//   5. While faults are fewer than half of the members not refused, each costs at most one member.
//
// The network is not a set of queues. What a member has said stays on offer, and another may hear
// it at any time and in any order. That covers slow links, freezes, and views that a forwarder
// passes on. A fault is a member that leaves (a crash, a cancel), or one that blames another
// whatever state that is in (a reset, a partition, a link that opens too late), or a hub that
// crashes when it has told only some that all are whole. Any member that has not voted may be
// refused. Timers, tensor bytes and forwarding are left to the simulator's tests. Members
// exit only in the search with no faults, and all can be dialled: if the hub crashes and those that
// it has told are gone or are clients, the rest may fail, untouched.
//
//   -DMEMBERS=3..5
//   -DFAULTS=n          at most so many; without it there is no bound
//   -DDISCOUNT_ABSENT   a wrong rule: a member that is ABSENT does not count, as with NOT_FINITE
//   -DDISCOUNT_VOTERS   another: a member that is refused does not count, though it has voted
//   -DNO_WAIT_FOR_HUB   another: a member with no quorum fails at once
//   -DFORGET_COMMITS    another: the node of a member that has committed in a star knows no more

#define EVERYONE ((1 << MEMBERS) - 1)
#define ONLY(member) (1 << (member))
#define HAS(set, member) (((set) >> (member)) & 1)
#define SIZE(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2) + HAS(set, 3) + HAS(set, 4))
#define EARLIEST(set) ((set) & -(set))
#define OUTWEIGHS(side, rest) \
    (SIZE(side) > SIZE(rest) || (SIZE(side) == SIZE(rest) && EARLIEST(side) < EARLIEST(rest)))

#define me _pid
#define HUB 0

#define NONE 0
#define WHOLE 1
#define AGAIN 2

mtype = { RUNNING, COMMITTED, GOING_AGAIN, FAILED };

mtype state[MEMBERS] = RUNNING;
byte vote[MEMBERS];
byte blamed[MEMBERS];
byte faults;
byte meshed; // a set
bool hub_crashed;

// Whoever blames one of these is taken to know that it doesn't count. That can only add quorums:
// with less knowledge it would leave, as a fault lets it do anyway.
byte discounted;

// Blames only grow, so a member has at most one view for each vote and number of blames. A view is
// kept as the set of members that it does not blame; 0 is no view.
#define VIEWS_EACH (2 * MEMBERS)
#define VIEW(author, count, its_vote) \
    views[(author) * VIEWS_EACH + 2 * (count) + (its_vote) - WHOLE]
byte views[MEMBERS * VIEWS_EACH];

// Scratch, within one step.
hidden byte i, j, view, side, rest, plan, matters, lost;

#define PRESENT(member) (EVERYONE & ~blamed[member])
#define LISTENS_TO(member, author) \
    (state[member] == RUNNING && (author) != (member) && !HAS(blamed[member], author))
#define CAN_ASK(member, other) (HAS(meshed, member) || (member) == HUB || (other) == HUB)
#if defined(FORGET_COMMITS) || (defined(FAULTS) && FAULTS == 0)
#define IS_ABSENT(member) \
    ((member) == HUB -> hub_crashed : state[member] == COMMITTED && !HAS(meshed, member))
#else
#define IS_ABSENT(member) ((member) == HUB && hub_crashed)
#endif
#define HAS_QUORUM OUTWEIGHS(PRESENT(me), blamed[me] & ~discounted)
#ifdef NO_WAIT_FOR_HUB
#define AWAITS_HUB false
#else
#define AWAITS_HUB (vote[me] == WHOLE && LISTENS_TO(me, HUB) && blamed[HUB] == 0)
#endif
#define IS_NEWS(member, view, its_vote) \
    ((PRESENT(member) & ~(view)) != 0 || ((its_vote) == AGAIN && vote[member] != AGAIN))

// -- Checks --

inline check_decisions() {
    plan = 0;
    for (i : 0 .. MEMBERS - 1) {
        assert(state[i] != COMMITTED || vote[i] == WHOLE);
        side = 0;
        for (j : 0 .. MEMBERS - 1) {
            assert(state[i] != COMMITTED || state[j] != GOING_AGAIN);
            side = side | (state[j] == GOING_AGAIN && blamed[j] == blamed[i]) << j
        }
        rest = PRESENT(i) & ~side;
        if
        :: state[i] == GOING_AGAIN && OUTWEIGHS(side, rest) ->
            assert(plan == 0 || plan == PRESENT(i));
            plan = PRESENT(i)
        :: else
        fi
    }
    skip
}

inline check_end() {
    lost = 0;
    for (i : 0 .. MEMBERS - 1) {
        assert(state[i] != RUNNING);
        lost = lost + (state[i] == FAILED && !HAS(discounted, i))
    }
#ifdef FAULTS
    assert(2 * faults >= MEMBERS - SIZE(discounted) || lost <= faults);
#endif
    skip
}

// Drops the views that can no longer matter to anybody, so that fewer states differ.
inline forget_views() {
    for (i : 0 .. MEMBERS * VIEWS_EACH - 1) {
        view = views[i];
        matters = false;
        j = 0;
        do
        :: view != 0 && !matters && j < MEMBERS ->
            matters = LISTENS_TO(j, i / VIEWS_EACH) && HAS(view, j) &&
                      (view == PRESENT(j) || IS_NEWS(j, view, WHOLE + i % 2));
            j++
        :: else -> break
        od;
        views[i] = (matters -> view : 0)
    }
    skip
}

// -- A member's steps --

inline conclude(outcome) {
    printf("member %d is %e, having blamed the set %d\n", me, outcome, blamed[me]);
    state[me] = outcome;
    check_decisions();
    // Of a member that has failed, it only matters whether it helps to make everyone whole.
    blamed[me] = (outcome == FAILED -> 0 : blamed[me]);
    meshed = (outcome == FAILED -> meshed | ONLY(me) : meshed);
    vote[me] = (vote[me] == WHOLE -> WHOLE : NONE)
}

inline send_view() {
    assert(vote[me] != NONE);
    VIEW(me, SIZE(blamed[me]), vote[me]) = PRESENT(me)
}

// hivei_round_run. Here every tie goes to the earliest member, so no check rests on an ABSENT being
// true. To fail at a tie, as the code does when nobody is ABSENT, is one of the faults.
inline run_round() {
    if
    :: HAS_QUORUM -> send_view()
    :: !HAS_QUORUM && AWAITS_HUB
    :: else -> conclude(FAILED)
    fi
}

inline turn_to_mesh() {
    meshed = meshed | ONLY(me)
}

// Only a member that lacks the result starts a vote to go again.
inline blame(members) {
    turn_to_mesh();
    blamed[me] = blamed[me] | (members);
    vote[me] = (vote[me] == NONE -> AGAIN : vote[me])
}

inline check_allreduce() {
    printf("member %d is whole\n", me);
    vote[me] = WHOLE;
    run_round()
}

inline take_refusal() {
    printf("member %d is refused\n", me);
    discounted = discounted | ONLY(me);
    conclude(FAILED)
}

inline hear_view(author, count, its_vote) {
    blame(EVERYONE & ~VIEW(author, count, its_vote));
    vote[me] = (its_vote == AGAIN -> AGAIN : vote[me]);
    run_round()
}

// A decision to go again brings its blames along, so that those who follow it have the same plan.
inline hear_decision(author) {
    if
    :: state[author] == FAILED || IS_ABSENT(author) -> blame(ONLY(author)); run_round()
    :: else ->
        if
        :: HAS(blamed[author], me) -> conclude(FAILED)
        :: !HAS(blamed[author], me) && state[author] == COMMITTED -> conclude(COMMITTED)
        :: else -> turn_to_mesh(); blamed[me] = blamed[author]; conclude(GOING_AGAIN)
        fi
    fi
}

// The link has failed, or leads to a node that doesn't know the round.
inline hear_close(other) {
    printf("member %d loses member %d\n", me, other);
#ifdef DISCOUNT_ABSENT
    discounted = discounted | (state[other] != RUNNING) << other;
#endif
    blame(ONLY(other));
    run_round()
}

// A member that has voted ignores a refusal: the next attempt will find the NaN again.
// The wrong rule is shown in a round where nobody gets the result, as a real NaN would have it.
#ifdef DISCOUNT_VOTERS
#define TAKES_REFUSAL true
#define GETS_RESULT false
#else
#define TAKES_REFUSAL (vote[me] == NONE)
#define GETS_RESULT (vote[me] == NONE)
#endif

// hivei_round_decide. Once every member is whole, no vote to go again can start.
#define FOR_ALL(TEST, value) \
    (TEST(0, value) && TEST(1, value) && TEST(2, value) && TEST(3 % MEMBERS, value) && \
     TEST(4 % MEMBERS, value))
#define VOTES(member, value) (vote[member] == (value))
#define IS_IN_STEP(member, value) \
    (!LISTENS_TO(me, member) || VIEW(member, SIZE(blamed[me]), value) == PRESENT(me))
#define QUORUM_VOTES(value) (HAS_QUORUM && VOTES(me, value) && FOR_ALL(IS_IN_STEP, value))
#define HEARS_ALL (me == HUB || meshed == EVERYONE)
#define MAY_COMMIT \
    ((HEARS_ALL && FOR_ALL(VOTES, WHOLE)) || (blamed[me] != 0 && QUORUM_VOTES(WHOLE)))
#define MAY_GO_AGAIN QUORUM_VOTES(AGAIN)

// -- What can happen --

#define STEP(condition, action) \
    :: d_step { state[me] == RUNNING && (condition) -> action; forget_views() }

#ifdef FAULTS
#define FAULT(condition, action) STEP(faults < FAULTS && (condition), faults++; action)
#else
#define FAULT(condition, action) STEP(condition, action)
#endif

#define HEAR(author, count, its_vote) \
    STEP(HAS(VIEW(author, count, its_vote), me) && LISTENS_TO(me, author) && \
         CAN_ASK(me, author) && \
         IS_NEWS(me, VIEW(author, count, its_vote), its_vote), hear_view(author, count, its_vote))

// A view with no blames is no news, and one that reaches a member blames neither it nor its author.
#define HEAR_EITHER(author, count) HEAR(author, count, WHOLE) HEAR(author, count, AGAIN)
#if MEMBERS == 3
#define HEAR_ANY(author) HEAR_EITHER(author, 1)
#elif MEMBERS == 4
#define HEAR_ANY(author) HEAR_EITHER(author, 1) HEAR_EITHER(author, 2)
#else
#define HEAR_ANY(author) HEAR_EITHER(author, 1) HEAR_EITHER(author, 2) HEAR_EITHER(author, 3)
#endif

#define STEPS_WITH(other) \
    HEAR_ANY(other) \
    STEP(LISTENS_TO(me, other) && CAN_ASK(me, other) && \
         (state[other] != RUNNING || HAS(blamed[other], me)), \
         hear_decision(other)) \
    FAULT(LISTENS_TO(me, other), hear_close(other))

active [MEMBERS] proctype member() {
    do
    STEP(GETS_RESULT, check_allreduce())
    STEP(TAKES_REFUSAL, take_refusal())
    STEP(MAY_COMMIT, conclude(COMMITTED))
    STEP(MAY_GO_AGAIN, conclude(GOING_AGAIN))
    STEP(!HAS(meshed, me), turn_to_mesh())
    STEP(!HAS_QUORUM && !AWAITS_HUB, conclude(FAILED))
    FAULT(true, conclude(FAILED))
    FAULT(state[HUB] == COMMITTED && blamed[HUB] == 0 && !hub_crashed, hub_crashed = true)
    STEPS_WITH(0)
    STEPS_WITH(1)
    STEPS_WITH(2)
#if MEMBERS > 3
    STEPS_WITH(3)
#endif
#if MEMBERS > 4
    STEPS_WITH(4)
#endif
    :: atomic { me == 0 && timeout -> d_step { check_end() } }
    od
}
