/* The fake driver's capture and replay of graphs.
   FAKE_GRAPH_FAULT=idle makes a graph's replay do nothing, and FAKE_GRAPH_FAULT=late every replay but its first.
   FAKE_GRAPH_LOG=FILE appends a line for each capture and each replay. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind);

/* A graph is a list of launches. While one is being captured, a launch on any stream joins it and does not run. */
typedef int (*Work)(uint64_t);
typedef struct { Work work; uint64_t argument; } Launch;
typedef struct { Launch *launches; size_t count, replays; } Graph;
static Graph *capturing;

int fake_is_capturing(void) { return capturing != NULL; }

int fake_launch(Work work, uint64_t argument) {
  if (!capturing) return work(argument);
  capturing->launches = realloc(capturing->launches, (capturing->count + 1) * sizeof(Launch));
  capturing->launches[capturing->count++] = (Launch){work, argument};
  return 0;
}

typedef struct { void *to; const void *from; size_t size; } Copy;
static int copy_later(uint64_t address) {
  Copy *copy = (Copy *)address;
  return aclrtMemcpy(copy->to, copy->size, copy->from, copy->size, 0);
}
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind, void *stream) {
  if (!capturing) return aclrtMemcpy(to, room, from, size, kind);
  return fake_launch(copy_later, (uint64_t)memcpy(malloc(sizeof(Copy)), &(Copy){to, from, size}, sizeof(Copy)));
}

static void note(const char *what, const Graph *graph) {
  FILE *log = getenv("FAKE_GRAPH_LOG") ? fopen(getenv("FAKE_GRAPH_LOG"), "a") : NULL;
  if (log) fprintf(log, "%s of %zu launches\n", what, graph->count), fclose(log);
}

int aclmdlRICaptureBegin(void *stream, int mode) { capturing = calloc(1, sizeof(Graph)); return 0; }
int aclmdlRICaptureGetInfo(void *stream, int *is_active, Graph **graph) {
  *is_active = capturing != NULL;
  if (graph) *graph = capturing;
  return 0;
}
int aclmdlRICaptureEnd(void *stream, Graph **graph) {
  note("capture", *graph = capturing);
  capturing = NULL;
  return 0;
}
int aclmdlRIExecuteAsync(Graph *graph, void *stream) {
  const char *fault = getenv("FAKE_GRAPH_FAULT") ? getenv("FAKE_GRAPH_FAULT") : "";
  int is_idle = !strcmp(fault, "idle") || (!strcmp(fault, "late") && graph->replays), error = 0;
  graph->replays++;
  note("replay", graph);
  for (size_t i = 0; i < graph->count && !is_idle && !error; i++)
    error = graph->launches[i].work(graph->launches[i].argument);
  return error;
}
int aclmdlRIDestroy(Graph *graph) { free(graph->launches); free(graph); return 0; }
int aclmdlRICaptureThreadExchangeMode(int *mode) { return 0; }
int aclmdlRIGetId(Graph *graph, uint32_t *id) { *id = (uintptr_t)graph >> 4; return 0; }
