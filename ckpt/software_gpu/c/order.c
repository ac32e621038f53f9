// Finds a missing wait between streams.
//
// Work is done as soon as it is queued, so a missing wait would never show in a result. Vector clocks show it: each
// stream counts its own kernels, and knows how many of every other stream's come before its next. Events, and waits by
// the host, pass that knowledge on. Two kernels race if they touch the same bytes, one of them writes, and neither is
// known to come first. Bytes are compared by address, so a tensor that is freed too early races with its memory's
// next owner.
#include "device.h"

enum { REMEMBERED = 1 << 15 };  // accesses of each stream; an older one is forgotten

typedef struct {
  const char *start, *end, *what;
  uint64_t tick;
  bool writes;
} Access;

static struct {
  Stream *stream;
  Access *accesses;  // a ring, in the order of their ticks
  uint64_t count;
} slots[MOST_STREAMS];
static int slot_count = 1;
static Clock host;  // what the host has waited for comes before all that is queued later
static __thread char race[MESSAGE];
static __thread bool has_race;
__thread uint64_t order_started;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void join(Clock *into, const Clock *other) {
  for (int slot = 1; slot < slot_count; slot++)
    if (into->of[slot] < other->of[slot]) into->of[slot] = other->of[slot];
}

// torch makes hundreds of streams and uses a few, so a stream gets its slot on first use.
static Clock *clock_of(Stream *stream) {
  if (!stream->slot) {
    if (slot_count == MOST_STREAMS) {
      fprintf(stderr, "The software GPU follows %d streams at most.\n", MOST_STREAMS - 1);
      abort();
    }
    stream->seen = calloc(1, sizeof(Clock));
    slots[slot_count].stream = stream;
    slots[slot_count].accesses = calloc(REMEMBERED, sizeof(Access));
    stream->slot = slot_count++;
  }
  return stream->seen;
}

#define LOCKED(statement) \
  pthread_mutex_lock(&lock); \
  statement; \
  pthread_mutex_unlock(&lock)

void order_start(Stream *stream) {
  order_started++;
  LOCKED(join(clock_of(stream), &host); stream->seen->of[stream->slot]++);
}

bool order_host_knows(const Clock *event) {
  bool knows = true;
  LOCKED(for (int slot = 1; slot < slot_count; slot++) knows &= event->of[slot] <= host.of[slot]);
  return knows;
}

void order_record(Stream *stream, Clock *event) { LOCKED(*event = *clock_of(stream)); }
void order_wait(Stream *stream, const Clock *event) { LOCKED(join(clock_of(stream), event)); }
void order_host_waits(const Clock *event) { LOCKED(join(&host, event)); }
void order_host_waits_for_stream(Stream *stream) { LOCKED(join(&host, clock_of(stream))); }

void order_host_waits_for_device(int device) {
  pthread_mutex_lock(&lock);
  for (int slot = 1; slot < slot_count; slot++)
    if (slots[slot].stream->device == device) join(&host, slots[slot].stream->seen);
  pthread_mutex_unlock(&lock);
}

static const Access *find_conflict(int slot, uint64_t ordered, const Access *now) {
  uint64_t count = slots[slot].count;
  for (uint64_t back = 1; back <= count && back <= REMEMBERED; back++) {
    const Access *then = &slots[slot].accesses[(count - back) % REMEMBERED];
    if (then->tick <= ordered) break;
    if ((then->writes || now->writes) && then->start < now->end && now->start < then->end) return then;
  }
  return NULL;
}

void order_access(Stream *stream, const char *what, const void *start, size_t size, bool writes) {
  pthread_mutex_lock(&lock);
  Clock *clock = clock_of(stream);
  join(clock, &host);  // the allocator may have asked after an event since the kernel started, to reuse a block
  Access now = {start, (const char *)start + size, what, clock->of[stream->slot], writes};
  for (int slot = 1; slot < slot_count && !has_race; slot++) {
    const Access *then = find_conflict(slot, clock->of[slot], &now);
    if ((has_race = then))
      snprintf(race, sizeof race,
               "%s %s memory on stream %d that %s %s on stream %d, and no wait puts them in order. Make one stream "
               "wait for the other, also before the memory is freed.",
               what, writes ? "writes" : "reads", stream->slot, then->what, then->writes ? "writes" : "reads", slot);
  }
  slots[stream->slot].accesses[slots[stream->slot].count++ % REMEMBERED] = now;
  pthread_mutex_unlock(&lock);
}

// The first race that this thread has met since it last asked, or NULL.
const char *order_take_race(void) {
  const char *found = has_race ? race : NULL;
  has_race = false;
  return found;
}
